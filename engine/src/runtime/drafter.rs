//! Finds a model's drafter.

use onecopy_loader::gguf::{Gguf, Header};

use crate::plan::{DrafterKind, DrafterPlan};
use crate::program::{Head, Program};
use crate::{Draft, Error, Options, Result, families};

/// The drafter that `options` ask for, if it is more than the lookup. One that is a head is added to `program`.
pub fn find(header: &Header, program: &mut Program, options: &Options) -> Result<Option<DrafterPlan>> {
    let kind = |head: &Head| if head.norms.is_some() { DrafterKind::Block } else { DrafterKind::Assistant };
    Ok(match &options.draft {
        Draft::Off | Draft::Lookup => None,
        // A model runs whatever is wrong with its own block.
        Draft::Auto => match families::own_head(header, program) {
            Ok(head) => head.map(|head| DrafterPlan::of(kind(program.head.insert(head)))),
            Err(error) => Some(DrafterPlan::of(DrafterKind::Block).left_out(error)),
        },
        Draft::Model(file) => {
            program.head = head_in(file, header, program)?;
            Some(DrafterPlan::of(program.head.as_ref().map_or(DrafterKind::Model, kind)))
        }
    })
}

/// As [`families::head_beside`], with an error that names the drafter.
pub fn head_in(file: &Gguf, header: &Header, program: &Program) -> Result<Option<Head>> {
    families::head_beside(header, program, file.header()).map_err(|error| {
        let name = if file.path().as_os_str().is_empty() { "the drafter".into() } else { format!("{:?}", file.path()) };
        let why = if let Error::InvalidModel(why) = error { why } else { error.to_string() };
        Error::InvalidOption(format!("{name} cannot draft for this model: {why}"))
    })
}
