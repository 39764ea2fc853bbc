//! `/api/create`, `/api/copy` and `/api/blobs`. A client names models and digests, and never a path.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use onecopy_store::created::{self, Recipe, Upload};
use onecopy_store::{Environment, Error, catalog};
use serde_json::Value;

use super::model_name;
use super::progress::Progress;
use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::Posted;
use crate::http::fields::Fields;
use crate::protocols::messages;
use crate::service::Service;

/// Each is looked for in every store.
const MAX_FILES: usize = 1024;

/// The digest of each file, by a name that serves only to tell its kind.
type Files = BTreeMap<String, String>;

pub async fn create(State(service): State<Arc<Service>>, Posted { mut fields, arrival }: Posted) -> Outcome<Response> {
    let (name, streams) = (destination(&service, model_name(&mut fields)?)?, fields.take("stream")?.unwrap_or(true));
    let (mut recipe, from) = (recipe(&mut fields)?, fields.text("from")?);
    let (files, drafters): (Files, Files) = (fields.or_default("files")?, fields.or_default("draft_files")?);
    if from.is_some() != files.is_empty() {
        return Err(Failure::bad_request("send either from, with a model's name, or files, with digests"));
    }
    if files.len() > MAX_FILES || drafters.len() > 1 {
        return Err(Failure::bad_request(format!("files may have {MAX_FILES} entries, and draft_files one")));
    }
    let progress = Progress::of(service, move |service, observer| {
        let (_body, environment) = (arrival, &service.catalog.environment);
        let base = match from.as_deref().map(|from| (from, service.catalog.entry(from))) {
            Some((from, Err(Error::NotFound(_)))) => catalog::pull(environment, from, observer)?.model,
            Some((_, entry)) => entry?.model,
            None => created::model_of(blobs(environment, files)?)?,
        };
        recipe.drafter = blobs(environment, drafters)?.pop().map(|(_, path)| path);
        Ok(created::create(environment, &name, &base, &recipe, observer).map(|_| None)?)
    });
    progress.await?.respond(streams).await
}

pub async fn copy(State(service): State<Arc<Service>>, Posted { mut fields, .. }: Posted) -> Outcome<()> {
    let (source, name) =
        (fields.required_text("source")?, destination(&service, fields.required_text("destination")?)?);
    let progress = Progress::of(service, move |service, observer| {
        let (base, environment) = (service.catalog.entry(&source)?.model, &service.catalog.environment);
        Ok(created::create(environment, &name, &base, &Recipe::default(), observer).map(|_| None)?)
    });
    progress.await?.respond(false).await.map(drop)
}

/// `name`, if a client may make a model of that name.
fn destination(service: &Service, name: String) -> Outcome<String> {
    created::check_name(&name)?;
    if service.catalog.is_reserved(&name) {
        let message = format!("{name} was named on the server's command line, so it is not replaced from here");
        return Err(Failure::new(StatusCode::FORBIDDEN, message));
    }
    Ok(name)
}

fn recipe(fields: &mut Fields) -> Outcome<Recipe> {
    let as_fields = "send from or files, with system, template and parameters as fields";
    for (name, why) in [
        ("modelfile", as_fields),
        ("path", as_fields),
        ("adapters", "merge a LoRA adapter into the weights"),
        ("quantize", "pull a quant, or make one with llama-quantize"),
        ("quantization", "pull a quant, or make one with llama-quantize"),
        ("draft_quantize", "make the quant with llama-quantize"),
        ("remote_host", "models run on this machine"),
    ] {
        fields.refuse(name, why)?;
    }
    let licenses = match fields.or_default("license")? {
        Value::Null => Vec::new(),
        Value::String(only) => vec![only],
        list => serde_json::from_value(list)
            .map_err(|_| Failure::bad_request("license should be text, or a list of texts"))?,
    };
    let messages = messages::messages(fields, &mut Default::default())?;
    if messages.iter().any(|message| !message.tool_calls.is_empty() || !message.images.is_empty()) {
        return Err(Failure::bad_request("a model's stored messages cannot have tool calls or images"));
    }
    Ok(Recipe {
        template: fields.text("template")?,
        has_renderer: fields.text("renderer")?.is_some(),
        system: fields.text("system")?,
        parameters: fields.or_default("parameters")?,
        messages: Some(messages).filter(|messages| !messages.is_empty()),
        licenses,
        drafter: None,
    })
}

fn blobs(environment: &Environment, files: Files) -> Outcome<Vec<(String, PathBuf)>> {
    let find = |(name, digest): (String, String)| match created::blob(environment, &digest)? {
        Some(path) => Ok((name, path)),
        None => Err(Failure::bad_request(format!("{name:?} is not here; send it to /api/blobs/{digest} first"))),
    };
    files.into_iter().map(find).collect()
}

pub async fn has_blob(State(service): State<Arc<Service>>, uri: Uri) -> Outcome<()> {
    let digest = digest_in(&uri);
    let missing = Failure::new(StatusCode::NOT_FOUND, format!("blob {digest:?} not found"));
    blocking(move || created::blob(&service.catalog.environment, &digest)?.map(drop).ok_or(missing)).await
}

/// A file that some store has is not written again. Its body is still read, since a client that is cut off while it sends
/// may never see the answer.
pub async fn upload(State(service): State<Arc<Service>>, uri: Uri, mut body: Body) -> Outcome<StatusCode> {
    let _places = (service.join_queue()?, service.transfers.clone().acquire_owned().await);
    let (environment, digest) = (service.catalog.environment.clone(), digest_in(&uri));
    let begin = move || {
        let is_missing = created::blob(&environment, &digest)?.is_none();
        Ok(is_missing.then(|| Upload::begin(&environment, &digest)).transpose()?)
    };
    let mut upload = blocking(begin).await?;
    while let Some(bytes) = service.bodies.next_part(&mut body).await? {
        if let Some(mut own) = upload {
            upload = blocking(move || Ok(own.write(&bytes).map(|()| Some(own))?)).await?;
        }
    }
    match upload {
        Some(upload) => blocking(move || Ok(upload.finish().map(|()| StatusCode::CREATED)?)).await,
        None => Ok(StatusCode::OK),
    }
}

fn digest_in(uri: &Uri) -> String {
    percent_encoding::percent_decode_str(uri.path().trim_start_matches("/api/blobs/")).decode_utf8_lossy().into_owned()
}
