//! Where Ollama keeps its store.

use std::path::{Path, PathBuf};

use crate::disk::{children, distinct, read_text};
use crate::environment::Environment;

/// The service's store as Ollama's installer, distributions' packages and the snap set it up.
const LINUX_SERVICES: [&str; 5] = [
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
];
const SYSTEMD_UNITS: &str = "/etc/systemd/system";

/// `OLLAMA_MODELS` alone if it is set, as in Ollama. Otherwise the user's own store, then the system service's.
pub fn roots(environment: &Environment) -> Vec<PathBuf> {
    if let Some(root) = environment.ollamas("OLLAMA_MODELS") {
        return vec![root.into()];
    }
    let in_home = |home: &Path| home.join(".ollama").join("models");
    let mut roots = Vec::from_iter(environment.home().map(in_home));
    if cfg!(target_os = "linux") {
        roots.extend(set_for_service(Path::new(SYSTEMD_UNITS)));
        // Those that may exist, and the installer's in any case, so that an error can name it.
        let others = LINUX_SERVICES[1..].iter().filter(|root| !matches!(Path::new(root).try_exists(), Ok(false)));
        roots.extend(LINUX_SERVICES[..1].iter().chain(others).map(PathBuf::from));
    } else if cfg!(windows) {
        // The home of a service that runs as the system. It is closed to most users, store or no store.
        let home = environment.raw("SystemRoot").map(|root| Path::new(&root).join(r"System32\config\systemprofile"));
        roots.extend(home.as_deref().map(in_home).filter(|root| root.is_dir()));
    }
    distinct(roots)
}

/// The last `OLLAMA_MODELS` in the service's unit and its overrides, which is how Ollama's manual moves the store.
fn set_for_service(units: &Path) -> Option<PathBuf> {
    let overrides = children(&units.join("ollama.service.d")).unwrap_or_default();
    let overrides = overrides.into_iter().filter(|(name, _)| name.ends_with(".conf")).map(|(_, path)| path);
    [units.join("ollama.service")].into_iter().chain(overrides).rev().find_map(|path| {
        let text = read_text(&path).ok()?;
        text.lines().rev().find_map(assigned_in).map(PathBuf::from)
    })
}

/// From `Environment="OLLAMA_MODELS=/a b" OTHER=c`, with or without the quotes.
fn assigned_in(line: &str) -> Option<&str> {
    let assignments = line.trim_start().strip_prefix("Environment")?.trim_start().strip_prefix('=')?;
    let (before, value) = assignments.rsplit_once("OLLAMA_MODELS=")?;
    let quotes = ['"', '\''];
    match (before.chars().next_back(), value.chars().next()?) {
        (Some(quote), _) if quotes.contains(&quote) => value.split(quote).next(),
        (Some(other), _) if !other.is_whitespace() => None,
        (_, quote) if quotes.contains(&quote) => value[1..].split(quote).next(),
        _ => value.split_whitespace().next(),
    }
    .filter(|root| root.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn assignments_are_read_in_each_spelling() {
        for (line, expected) in [
            (r#"Environment="OLLAMA_MODELS=/big disk/ollama""#, Some("/big disk/ollama")),
            (r#"Environment="OLLAMA_HOST=::" "OLLAMA_MODELS=/a" "B=c""#, Some("/a")),
            ("Environment=OLLAMA_MODELS=/a B=c", Some("/a")),
            (r#" Environment = OLLAMA_MODELS="/a b""#, Some("/a b")),
            (r#"#Environment="OLLAMA_MODELS=/a""#, None),
            ("Environment=OLD_OLLAMA_MODELS=/a", None),
            ("Environment=OLLAMA_MODELS=", None),
        ] {
            assert_eq!(assigned_in(line), expected, "{line}");
        }
    }

    #[test]
    fn the_last_override_wins() {
        let units = tempfile::tempdir().unwrap();
        fs::create_dir(units.path().join("ollama.service.d")).unwrap();
        assert_eq!(set_for_service(units.path()), None);
        for (file, root, expected) in [
            ("ollama.service", "/unit", "/unit"),
            ("ollama.service.d/override.conf", "/override", "/override"),
            ("ollama.service.d/10-early.conf", "/early", "/override"),
            ("ollama.service.d/override.conf.old", "/old", "/override"),
        ] {
            fs::write(units.path().join(file), format!("[Service]\nEnvironment=\"OLLAMA_MODELS={root}\"\n")).unwrap();
            assert_eq!(set_for_service(units.path()), Some(expected.into()));
        }
    }
}
