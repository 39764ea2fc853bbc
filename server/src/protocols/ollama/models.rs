//! `/api/tags`, `/api/show`, `/api/ps` and `/api/delete`.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use onecopy::Header;
use onecopy::frontend::{self, ChosenTemplate};
use onecopy_store::catalog::{self, Entry};
use onecopy_store::created::Modelfile;
use onecopy_store::model::{Preset, Preview, StoreKind, to_json};
use serde_json::{Map, Value, json};

use super::{model_name, timestamp};
use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::Posted;
use crate::http::response::{joined, json_response};
use crate::pool::{Context, ModelPool, Placement};
use crate::service::Service;
use crate::traits::Traits;

fn details(entry: &Entry) -> Value {
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": entry.family,
        "families": [entry.family],
        "parameter_size": entry.parameter_size,
        "quantization_level": entry.quantization,
    })
}

fn listed(entry: &Entry, size: u64) -> Value {
    json!({ "name": entry.name, "model": entry.name, "size": size, "digest": entry.digest, "details": details(entry) })
}

pub async fn tags(State(service): State<Arc<Service>>) -> Outcome<Response> {
    let entries = service.catalog.entries().await?;
    blocking(move || {
        let traits = service.known_traits.of_all(&entries, &service.pool);
        let models: Value = entries.iter().zip(traits).map(|(entry, traits)| tag(entry, traits, &service)).collect();
        Ok(json_response(&json!({ "models": models })))
    })
    .await
}

fn tag(entry: &Entry, Traits { capabilities, model_context, width }: Traits, service: &Service) -> Value {
    let set = service.pool.usual_context(entry.model.preset()).map_or(usize::MAX, |usual| usual.tokens);
    let mut tag = listed(entry, entry.size);
    for (key, number) in [("context_length", model_context.map(|most| most.min(set))), ("embedding_length", width)] {
        number.inspect(|&number| tag["details"][key] = number.into());
    }
    joined(tag, json!({ "modified_at": timestamp(entry.modified), "capabilities": capabilities }))
}

pub async fn ps(State(service): State<Arc<Service>>) -> Response {
    let models = service.pool.survey(|status| {
        let (plan, on_gpus) = (status.loaded.model.plan(), status.loaded.model.gpu_bytes());
        let working = plan.devices.iter().filter(|device| device.computes());
        let devices =
            working.map(|device| json!({ "name": device.name, "kind": device.kind, "layers": device.layers.len() }));
        let context = Context::new(&status.loaded.model, service.pool.usual_context(status.entry.model.preset()));
        let state = json!({
            "expires_at": timestamp(SystemTime::now() + status.time_left),
            "size_vram": on_gpus,
            "context_length": context.tokens(),
            "devices": devices.collect::<Value>(),
        });
        joined(listed(status.entry, on_gpus + status.loaded.cpu_bytes()), state)
    });
    json_response(&json!({ "models": models }))
}

pub async fn show(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<Response> {
    let entry = service.catalog.find(&model_name(&mut posted.fields)?).await?;
    blocking(move || {
        let Preview { header, preset, .. } = entry.model.preview()?;
        let of_file = header.metadata().get::<&str>("tokenizer.chat_template").ok().flatten();
        let (chosen, stored) = (service.pool.settings.chat_template.as_ref(), preset.template.as_deref());
        let mut template = chosen.map(ChosenTemplate::text).or(stored).or(of_file).unwrap_or_default().to_owned();
        let vision = service.pool.companions.vision_for(&header, &preset);
        let capabilities = frontend::capabilities(&header, &vision, chosen, stored);
        // Continue sends a suffix only if it finds that word in the template, so a comment has it.
        if capabilities.contains(&"insert") && !template.contains(".Suffix") {
            let (open, close) = if chosen.is_none() && stored.is_some() { ("{{/*", "*/}}") } else { ("{#", "#}") };
            template += &format!("{open} A .Suffix goes between the model's fill-in-the-middle tokens. {close}");
        }
        let tensors = header.tensors().iter();
        let tensors =
            tensors.map(|each| json!({ "name": each.name, "type": each.kind.to_string(), "shape": each.dims }));
        let (context, mut model_info) = (context(&service.pool, &entry, &header, &preset), model_info(&header, &entry));
        // Clients take their window from this key, and would send more than fits.
        model_info.extend(context.map(|tokens| (format!("{}.context_length", entry.family), tokens.into())));
        let mut shown = json!({
            "license": preset.license,
            "modelfile": Modelfile::describe(&entry.name, &preset),
            "parameters": preset.parameter_table(),
            "template": template,
            "system": preset.system,
            "messages": preset.to_json().get("messages"),
            "details": details(&entry),
            "model_info": model_info,
            "context_length": context,
            "model_context": frontend::model_context(&header).ok(),
            "tensors": tensors.collect::<Value>(),
            "capabilities": capabilities,
            "modified_at": timestamp(entry.modified),
        });
        shown.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null() && value != ""));
        Ok(json_response(&shown))
    })
    .await
}

/// The context that a request with no `num_ctx` can have, if the model would load at all.
fn context(pool: &ModelPool, entry: &Entry, header: &Header, preset: &Preset) -> Option<usize> {
    let usual_context = pool.usual_context(preset).map(|usual| usual.tokens);
    let (placement, (companions, _)) =
        (Placement { usual_context, ..Placement::default() }, pool.companions.for_model(header, preset));
    let alone = pool.context_alone(&entry.name, header, placement, &companions).ok();
    let now = pool.survey(|status| (status.entry.name == entry.name).then(|| status.loaded.model.context_that_fits()));
    let fits = now.into_iter().chain([alone]).max()??;
    Some(fits.min(usual_context.unwrap_or(usize::MAX)))
}

/// The header's keys, without the vocabulary. Other long arrays are null.
fn model_info(header: &Header, entry: &Entry) -> Map<String, Value> {
    let keys = header.metadata().settings().filter(|(key, _)| *key != "tokenizer.chat_template");
    let value = |value| Some(to_json(value)).filter(|json| !json.is_object()).unwrap_or_default();
    let count = ("general.parameter_count".into(), entry.parameter_count.into());
    keys.map(|(key, each)| (key.to_owned(), value(each))).chain([count]).collect()
}

pub async fn delete(State(service): State<Arc<Service>>, mut posted: Posted) -> Outcome<()> {
    let name = model_name(&mut posted.fields)?;
    // A damaged model is not found, and can be deleted all the same.
    let (entry, weights) = service.catalog.find_weights(&name).await.ok().unzip();
    // A model that was created here is only a name for its weights.
    let owns_weights = entry.as_ref().is_some_and(|entry| entry.store != StoreKind::Created);
    if service.catalog.is_reserved(&name)
        || owns_weights && weights.iter().any(|each| service.catalog.is_operators(each))
    {
        let message = format!("{name} was named on the server's command line, so it is not deleted from here");
        return Err(Failure::new(StatusCode::FORBIDDEN, message));
    }
    let loaded = service.pool.find(&name, weights.as_ref().filter(|_| owns_weights));
    // A refusal should unload nothing, but Windows cannot delete a file that is open.
    let environment = service.catalog.environment.clone();
    let remove = blocking(move || Ok(catalog::remove(&environment, &name).map(drop)?));
    match loaded {
        Some(id) if cfg!(windows) && entry.is_some_and(|entry| entry.store == StoreKind::Cache) => {
            service.pool.evict(id).await;
            remove.await
        }
        Some(id) => {
            remove.await?;
            service.pool.evict(id).await;
            Ok(())
        }
        None => remove.await,
    }
}
