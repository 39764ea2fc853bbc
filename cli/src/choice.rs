//! `--device`, for every command that takes it.

use onecopy::device::{self, Choice, Visibility};

use crate::store;

const LIBRARY: &str = "OLLAMA_LLM_LIBRARY";

#[derive(Debug, Clone, clap::Args)]
pub struct DeviceArgs {
    /// Where to run, in order of preference: auto, gpu, cpu, Vulkan0, or an index, PCI address, UUID or part of a name
    /// from `onecopy devices`, with commas between them [default: auto]
    #[arg(long, env = "ONECOPY_DEVICE", value_name = "LIST")]
    device: Option<String>,
}

impl DeviceArgs {
    /// Finds the devices, and tells the user of any that a variable hid.
    pub fn choose(&self) -> anyhow::Result<Choice> {
        let choice = self.find()?;
        for notice in &choice.notices {
            crate::text::note(format_args!("warning: {notice}"));
        }
        Ok(choice)
    }

    /// As [`Self::choose`], but it prints nothing. Its failure is worth knowing before a download.
    pub fn find(&self) -> anyhow::Result<Choice> {
        let library = store::environment().ollamas(LIBRARY).filter(|name| name.as_encoded_bytes().starts_with(b"cpu"));
        Ok(match (&self.device, library) {
            (None, Some(name)) => {
                let mut choice = device::choose("cpu", &visibility())?;
                choice.reason = format!("{LIBRARY} is {name:?}");
                choice
            }
            (list, _) => device::choose(list.as_deref().unwrap_or("auto"), &visibility())?,
        })
    }

    /// Whether the user named the CPU as a place to run.
    pub fn lists_cpu(&self) -> bool {
        let mut entries = self.device.iter().flat_map(|list| list.split(','));
        entries.any(|entry| ["cpu", "none"].iter().any(|name| entry.trim().eq_ignore_ascii_case(name)))
    }
}

/// Which GPUs this process's environment hides.
pub fn visibility() -> Visibility {
    Visibility::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
}
