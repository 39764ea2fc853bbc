//! Finds a model's vision tower.

use std::sync::Arc;

use onecopy_loader::gguf::{Gguf, Header};

use crate::families::towers;
use crate::program::{Mutual, Op, Program, Tower};
use crate::vision::Blind;
use crate::{Error, Options, Projector, Result, Tokenizer};

/// A model's tower, or why the one that it came with cannot be used.
pub type Found = Result<Arc<Tower>, String>;

/// The tower that `options` ask for, if there is one. The model's `program` is readied for its views.
pub fn find(header: &Header, program: &mut Program, options: &Options) -> Result<Option<Found>> {
    let tower = match &options.projector {
        Projector::Off => return Ok(towers::is_in(header).then(|| Err("its tower has been turned off".into()))),
        Projector::Auto if !towers::is_in(header) => return Ok(None),
        // A model's text runs whatever is wrong with its own tower.
        Projector::Auto => match towers::build(header, header, program, options.image_tokens) {
            Ok(tower) => tower,
            Err(error) => return Ok(Some(Err(cause(error)))),
        },
        Projector::File(file) => tower_in(file, header, program, options.image_tokens)?,
    };
    let layout = &tower.design.layout;
    program.least_batch = if layout.mutual == Mutual::Nowhere { 1 } else { layout.most_in_a_view() };
    let stages = program.stages.iter_mut().chain(program.head.iter_mut().flat_map(|head| &mut head.stages));
    for op in stages.flat_map(|stage| &mut stage.ops) {
        if let Op::Attention { attention, .. } = op {
            attention.rope.axes = tower.design.model_axes;
        }
    }
    Ok(Some(Ok(tower.into())))
}

/// As [`towers::build`], with an error that names the projector.
pub fn tower_in(file: &Gguf, header: &Header, program: &Program, image_tokens: Option<usize>) -> Result<Tower> {
    towers::build(file.header(), header, program, image_tokens).map_err(|error| {
        let name = if file.path().as_os_str().is_empty() { "the file".into() } else { format!("{:?}", file.path()) };
        Error::InvalidOption(format!("{name} cannot be this model's projector: {}", cause(error)))
    })
}

fn cause(error: Error) -> String {
    if let Error::InvalidModel(why) = error { why } else { error.to_string() }
}

/// `tokenizer`, which then encodes images for the tower that was `found`.
pub fn seeing(tokenizer: Tokenizer, found: Option<&Found>) -> Tokenizer {
    match found {
        Some(Ok(tower)) => tokenizer.seeing(Arc::new(tower.design.layout.clone())),
        Some(Err(why)) => tokenizer.seeing(Arc::new(Blind(why.clone()))),
        None => tokenizer,
    }
}
