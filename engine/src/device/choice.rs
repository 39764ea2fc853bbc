//! Which devices a list such as `4060,iris` means.

use super::ids::id_starts_with;
use super::visibility::Hidden;
use super::{DeviceInfo, Gpu, PciAddress, Visibility, diagnose, gpus};
use crate::{Error, Result};

/// The devices to run on, and why.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Choice {
    /// The GPUs, in order of preference. Empty means the CPU alone.
    pub gpus: Vec<Gpu>,
    /// A clause that says why the first device, or the CPU, was chosen. It reads well after "because".
    pub reason: String,
    /// Lines for the user, such as that a variable hid a device.
    pub notices: Vec<String>,
}

const ASKED_FOR: &str = "it was asked for";

/// Finds the devices that `list` names. Its entries have commas between them, and each is one of:
///
/// - `auto`: every visible hardware GPU, best first, if there is any. A blank list means the same.
/// - `gpu`: the same, but it is an error if there is none.
/// - `cpu` or `none`, which must come last. Alone, it leaves the GPUs' drivers untouched.
/// - an index into [`gpus`], a PCI address, part of a name, or the start of a UUID or of ROCm's id.
/// - llama.cpp's name for a GPU, such as `Vulkan0`.
pub fn choose(list: &str, visibility: &Visibility) -> Result<Choice> {
    let entries = gpu_entries(list)?;
    if entries.is_empty() {
        return Ok(Choice { gpus: Vec::new(), reason: ASKED_FOR.into(), notices: Vec::new() });
    }
    let gpus = gpus();
    let devices: Vec<DeviceInfo> = gpus.iter().map(|gpu| gpu.info.clone()).collect();
    let why_no_gpu = || diagnose(&devices, visibility).leading_cause().unwrap_or("there is no GPU").to_owned();
    let (indices, reason) = select(&entries, &devices, visibility, why_no_gpu)?;
    let is_named = |index: usize| {
        let named =
            entries.iter().filter(|entry| !is_by_rank(entry)).flat_map(|entry| named_by(entry, &devices, visibility));
        named.flatten().any(|device| device.index == index)
    };
    let gpu = |(place, index): (usize, usize)| Gpu { is_spare: place > 0 && !is_named(index), ..gpus[index].clone() };
    let gpus = indices.into_iter().enumerate().map(gpu).collect();
    Ok(Choice { gpus, reason, notices: visibility.notices(&devices) })
}

/// The entries before `cpu`, which is where the remainder goes whether or not it is named.
fn gpu_entries(list: &str) -> Result<Vec<&str>> {
    if list.trim().is_empty() {
        return Ok(vec!["auto"]);
    }
    let is_cpu = |entry: &&str| entry.eq_ignore_ascii_case("cpu") || entry.eq_ignore_ascii_case("none");
    let mut entries: Vec<&str> = list.split(',').map(str::trim).collect();
    entries.pop_if(|entry| is_cpu(entry));
    let fault = if entries.contains(&"") {
        "has an empty entry; remove the extra comma"
    } else if entries.iter().any(is_cpu) {
        "goes on after cpu, which takes all that is left; put cpu last"
    } else {
        return Ok(entries);
    };
    Err(Error::InvalidOption(format!("the device list {list:?} {fault}")))
}

/// The indices of the chosen devices, and the reason for the first.
fn select(
    entries: &[&str],
    devices: &[DeviceInfo],
    visibility: &Visibility,
    why_no_gpu: impl Fn() -> String,
) -> Result<(Vec<usize>, String)> {
    let hidden = visibility.hidden(devices);
    let hiding = |device: &DeviceInfo| hidden.iter().find(|hidden| hidden.index == device.index);
    let refuse = |cause: String| Error::NoSuchDevice(format!("{cause}; choose from {}", menu(devices, &hidden)));

    let mut chosen = Vec::new();
    let mut reason = None;
    for entry in entries {
        let (required, by_rank) = (entry.eq_ignore_ascii_case("gpu"), is_by_rank(entry));
        let named = match by_rank {
            true => devices.iter().filter(|device| device.is_hardware()).collect(),
            false => named_by(entry, devices, visibility).map_err(refuse)?,
        };
        let visible: Vec<&DeviceInfo> = named.iter().copied().filter(|device| hiding(device).is_none()).collect();
        if !visible.is_empty() {
            reason.get_or_insert_with(|| if by_rank { why_first(&visible) } else { ASKED_FOR.into() });
        } else if required {
            return Err(refuse(format!("no GPU can be used: {}", why_no_gpu())));
        } else if !by_rank {
            return Err(refuse(match named.first().and_then(|device| hiding(device)) {
                Some(hidden) => hidden.notice.clone(),
                None if devices.is_empty() => format!("no device matches {entry:?}, since no GPU driver offers any"),
                None => format!("no device matches {entry:?}"),
            }));
        }
        for device in visible {
            if !chosen.contains(&device.index) {
                chosen.push(device.index);
            }
        }
    }
    Ok((chosen, reason.unwrap_or_else(why_no_gpu)))
}

fn is_by_rank(entry: &str) -> bool {
    entry.eq_ignore_ascii_case("auto") || entry.eq_ignore_ascii_case("gpu")
}

/// The devices that an entry names, best first, or why it is unclear.
fn named_by<'a>(
    entry: &str,
    devices: &'a [DeviceInfo],
    visibility: &Visibility,
) -> Result<Vec<&'a DeviceInfo>, String> {
    let those = |test: &dyn Fn(&DeviceInfo) -> bool| devices.iter().filter(|device| test(device)).collect::<Vec<_>>();

    // A longer number is a model, such as 4060. A short one is never part of a name, such as "LLVM 15".
    if let (1..=2, Ok(index)) = (entry.len(), entry.parse::<usize>()) {
        return Ok(those(&|device| device.index == index));
    }
    if let Some(address) = PciAddress::parse(entry) {
        return Ok(those(&|device| device.pci_address == Some(address)));
    }
    let part = entry.to_lowercase();
    if let Some(Ok(number)) = part.strip_prefix("vulkan").map(str::parse::<usize>) {
        return Ok(Vec::from_iter(visibility.in_llama_cpp(devices).get(number).copied()));
    }
    // Names come before ids, since a770 and 7900 are hexadecimal too.
    let mut by_name = those(&|device| device.name.to_lowercase().contains(&part));
    if by_name.iter().any(|device| device.is_hardware()) {
        by_name.retain(|device| device.is_hardware());
    }
    if !by_name.is_empty() {
        return Ok(by_name);
    }
    let by_id = those(&|device| {
        let mut ids = device.uuid.map(|uuid| uuid.to_string()).into_iter().chain(device.rocm_id.clone());
        ids.any(|id| id_starts_with(&id, entry))
    });
    match by_id.len() {
        0 | 1 => Ok(by_id),
        count => Err(format!("the ids of {count} devices start with {entry:?}")),
    }
}

fn why_first(ranked: &[&DeviceInfo]) -> String {
    match ranked {
        [first, second, ..] if first.kind == second.kind => format!("it is the first of the {} GPUs", first.kind),
        [first, second, ..] => format!("{} GPUs rank above {} ones", first.kind, second.kind),
        _ => "it is the only usable GPU".into(),
    }
}

fn menu(devices: &[DeviceInfo], hidden: &[Hidden]) -> String {
    let item = |device: &DeviceInfo| match hidden.iter().find(|hidden| hidden.index == device.index) {
        Some(hidden) => format!("{} ({}, once {} is unset)", device.index, device.name, hidden.variable),
        None => format!("{} ({})", device.index, device.name),
    };
    devices.iter().map(item).chain(["cpu".into()]).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::super::visibility::tests::{variables, workstation};
    use super::*;

    fn pick(list: &str, devices: &[DeviceInfo], set: &str) -> Result<(Vec<usize>, String)> {
        select(&gpu_entries(list)?, devices, &variables(set), || "the cause".into())
    }

    #[test]
    fn entries_name_devices_in_order() {
        for (list, expected) in [
            ("auto", &[0, 1, 2, 3, 4][..]),
            (" ", &[0, 1, 2, 3, 4]),
            ("GPU", &[0, 1, 2, 3, 4]),
            ("iris,auto", &[4, 0, 1, 2, 3]),
            ("3, 1 ,3,CPU", &[3, 1]),
            ("5", &[5]),
            ("LLVMpipe", &[5]),
            ("3090", &[1]),
            ("radeon", &[2, 3]),
            ("l", &[4]),
            ("0000:64:00.0,03:00.0", &[3, 2]),
            ("a0a0", &[4]),
            ("GPU-21212121-2121-2121-2121-212121212121", &[0]),
            ("GPU-4B2C", &[2]),
            ("Vulkan0,vulkan3", &[4, 1]),
        ] {
            assert_eq!(pick(list, &workstation(), "").unwrap().0, expected, "{list}");
        }
    }

    #[test]
    fn the_reason_explains_the_first_device() {
        let all = workstation();
        for (list, devices, set, first, reason) in [
            ("auto", &all[..], "", Some(0), "it is the first of the discrete GPUs"),
            ("auto", &all, "CUDA_VISIBLE_DEVICES=-1", Some(2), "discrete GPUs rank above integrated ones"),
            ("gpu", &all[4..], "", Some(4), "it is the only usable GPU"),
            ("iris,auto", &all, "", Some(4), "it was asked for"),
            ("auto,llvmpipe", &all[5..], "", Some(5), "it was asked for"),
            ("auto", &all[5..], "", None, "the cause"),
            ("auto", &all, "GGML_VK_VISIBLE_DEVICES=0", None, "the cause"),
            ("Vulkan1", &all, "GGML_VK_VISIBLE_DEVICES=4,0", Some(5), "it was asked for"),
            ("auto", &all[3..], "OLLAMA_IGPU_ENABLE=0", None, "the cause"),
            ("auto", &all[4..], "OLLAMA_IGPU_ENABLE=1", Some(4), "it is the only usable GPU"),
            ("auto", &[], "", None, "the cause"),
        ] {
            let (chosen, said) = pick(list, devices, set).unwrap();
            assert_eq!((chosen.first().copied(), said.as_str()), (first, reason), "{list} with {set}");
        }
    }

    #[test]
    fn a_choice_that_cannot_be_met_lists_what_there_is() {
        let all = workstation();
        for (list, devices, set, expected) in [
            (
                "radeon",
                &all[4..5],
                "",
                "no device matches \"radeon\"; choose from 4 (Intel(R) Iris(R) Xe Graphics), cpu",
            ),
            ("0,15", &all, "", "no device matches \"15\"; choose from 0 (NVIDIA"),
            ("65:00.0", &all, "", "no device matches \"65:00.0\""),
            ("-", &all[..1], "", "no device matches \"-\""),
            ("\x1b[2J", &[], "", r#"no device matches "\u{1b}[2J", since no GPU driver offers any; choose from cpu"#),
            ("GPU-2", &all, "", "the ids of 2 devices start with \"GPU-2\""),
            ("gpu", &all[5..], "", "no GPU can be used: the cause; choose from 5 (llvmpipe"),
            (
                "4060",
                &all[..1],
                "CUDA_VISIBLE_DEVICES=",
                "CUDA_VISIBLE_DEVICES=\"\" hides NVIDIA GeForce RTX 4060; \
                 choose from 0 (NVIDIA GeForce RTX 4060, once CUDA_VISIBLE_DEVICES is unset), cpu",
            ),
        ] {
            let Err(Error::NoSuchDevice(message)) = pick(list, devices, set) else { panic!("{list} was met") };
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn a_malformed_list_is_refused() {
        for list in ["0,,1", "0,", ",cpu", "cpu,0"] {
            assert!(matches!(gpu_entries(list), Err(Error::InvalidOption(_))), "{list}");
        }
    }

    #[test]
    fn the_cpu_alone_needs_no_device_list() {
        assert!(gpu_entries(" CPU ").unwrap().is_empty());
        let choice = choose("cpu", &Visibility::default()).unwrap();
        assert_eq!((choice.gpus.len(), choice.reason.as_str()), (0, "it was asked for"));
    }
}
