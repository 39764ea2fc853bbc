//! `--draft`: what speculates.

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::Result;
use onecopy::{Draft, Header, frontend};
use onecopy_store::model::Preset;

use crate::arguments::wrong_usage;
use crate::text::warn_of;

#[derive(Debug, clap::Args)]
pub struct DraftArgs {
    /// What guesses tokens ahead, which changes only the speed: the text's own repetitions (lookup), those and the
    /// model's own drafter (auto), or those and a small model with the same vocabulary
    #[arg(long, value_name = "auto|off|lookup|MODEL", default_value = "auto", help_heading = "Placement")]
    draft: OsString,
}

impl DraftArgs {
    pub fn is_off(&self) -> bool {
        self.draft.eq_ignore_ascii_case("off")
    }

    /// What was asked for. A drafter that is named is downloaded if need be.
    pub fn open(&self) -> Result<Draft> {
        Ok(match self.draft.to_ascii_lowercase().to_str() {
            Some("auto") => Draft::Auto,
            Some("off") => Draft::Off,
            Some("lookup") => Draft::Lookup,
            Some(count) if count.parse::<u32>().is_ok() => {
                return Err(wrong_usage(
                    "--draft takes auto, off, lookup or a model; how many tokens it drafts is measured",
                ));
            }
            _ => Draft::Model(Arc::new(super::open(&self.draft)?.0)),
        })
    }

    /// As [`Self::open`], where `auto` takes the drafter that came with this model, and a named one must match it.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> Result<Draft> {
        Ok(match self.open()? {
            Draft::Model(file) => frontend::drafter(header, file)?,
            Draft::Auto => {
                let (draft, warning) = frontend::own_drafter(header, preset.drafter.as_deref());
                warn_of(warning);
                draft
            }
            other => other,
        })
    }
}
