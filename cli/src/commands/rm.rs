//! `onecopy rm`: deletes models that we downloaded or created.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use onecopy_store::{Error, Stores, catalog};

use crate::store;
use crate::text::{harmless, note};

#[derive(clap::Args)]
pub struct Args {
    /// Names, as given to `pull` or shown by `list`
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let environment = store::environment();
    for name in &args.models {
        let freed = match catalog::remove(&environment, name) {
            Err(Error::NotFound(_)) if Path::new(name).is_file() => {
                bail!("{name:?} is a file; rm takes the names that `onecopy list` shows")
            }
            freed => freed?,
        };
        // A closed pipe must not spare the models that follow.
        let _ = writeln!(io::stdout(), "removed {}, which freed {}", harmless(name), HumanBytes(freed));
        if let Ok(Some(other)) = Stores::scan(&environment).find(name) {
            note(format_args!("another copy remains, at {}", other.model.path().display()));
        }
    }
    Ok(())
}
