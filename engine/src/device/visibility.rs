//! The variables with which people hide GPUs from other programs, and expect them hidden here too.

use super::ids::{Vendor, id_starts_with};
use super::{DeviceInfo, DeviceKind};

/// Each variable with the maker whose cards it counts. Each picks among what those before it left, as HIP does
/// after ROCr; the one for all makers counts in Vulkan's own list instead.
const FILTERS: [(&str, Option<Vendor>); 4] = [
    ("ROCR_VISIBLE_DEVICES", Some(Vendor::Amd)),
    ("HIP_VISIBLE_DEVICES", Some(Vendor::Amd)),
    ("CUDA_VISIBLE_DEVICES", Some(Vendor::Nvidia)),
    ("GGML_VK_VISIBLE_DEVICES", None),
];

/// Ollama leaves out integrated GPUs when this is false.
const INTEGRATED_SWITCH: &str = "OLLAMA_IGPU_ENABLE";

/// The Vulkan loader acts on these itself. They matter here only as a reason why a card is missing.
const LOADER_VARIABLES: [&str; 4] =
    ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT", "VK_LOADER_DRIVERS_DISABLE"];

/// Which GPUs the user's environment hides. The default hides none.
#[derive(Debug, Clone, Default)]
pub struct Visibility {
    filters: Vec<Filter>,
    hides_integrated: bool,
    misspelt: bool,
    pub(super) loader_variable: Option<&'static str>,
}

#[derive(Debug, Clone)]
struct Filter {
    variable: &'static str,
    vendor: Option<Vendor>,
    value: String,
}

/// A device that a variable hides.
#[derive(Debug)]
pub(super) struct Hidden {
    pub index: usize,
    pub variable: &'static str,
    /// A clause that tells the user that it is hidden.
    pub notice: String,
}

impl Visibility {
    /// Reads `ROCR_VISIBLE_DEVICES`, `HIP_VISIBLE_DEVICES`, `CUDA_VISIBLE_DEVICES`, `GGML_VK_VISIBLE_DEVICES` and
    /// `OLLAMA_IGPU_ENABLE` through `lookup`, which is usually `|name| std::env::var(name).ok()`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let filter = |(variable, vendor)| Some(Filter { variable, vendor, value: lookup(variable)? });
        let is_false =
            |value: String| ["0", "f", "false"].contains(&value.to_lowercase().trim_matches([' ', '"', '\'']));
        Self {
            hides_integrated: lookup(INTEGRATED_SWITCH).is_some_and(is_false),
            filters: FILTERS.into_iter().filter_map(filter).collect(),
            misspelt: lookup("ROCM_VISIBLE_DEVICES").is_some(),
            loader_variable: LOADER_VARIABLES.into_iter().find(|name| lookup(name).is_some_and(|set| !set.is_empty())),
        }
    }

    /// The variable that hides the device at `index` of `devices`, which must be the whole list.
    pub fn hidden_by(&self, devices: &[DeviceInfo], index: usize) -> Option<&'static str> {
        self.hidden(devices).into_iter().find(|hidden| hidden.index == index).map(|hidden| hidden.variable)
    }

    /// A line for each hardware GPU that is hidden, and one for a misspelt variable.
    pub fn notices(&self, devices: &[DeviceInfo]) -> Vec<String> {
        let is_hardware = |hidden: &Hidden| devices.iter().any(|d| d.index == hidden.index && d.is_hardware());
        let hidden = self.hidden(devices).into_iter().filter(is_hardware).map(|hidden| hidden.notice);
        hidden.chain(self.misspelling().map(|(cause, fix)| format!("{cause}; {fix}"))).collect()
    }

    /// The cause and the fix, if a variable is set that nothing reads.
    pub(super) fn misspelling(&self) -> Option<(&'static str, &'static str)> {
        self.misspelt.then_some(("ROCM_VISIBLE_DEVICES does nothing", "the name is ROCR_VISIBLE_DEVICES"))
    }

    pub(super) fn hidden(&self, devices: &[DeviceInfo]) -> Vec<Hidden> {
        let mut hidden: Vec<Hidden> = Vec::new();
        let mut visible: Vec<&DeviceInfo> = devices.iter().collect();
        visible.sort_by_key(|device| (device.pci_address, device.index));
        for filter in &self.filters {
            let (counted, mut rest): (Vec<_>, Vec<_>) = visible.into_iter().partition(|device| filter.counts(device));
            let kept = filter.keep(&counted);
            for device in counted.iter().filter(|device| !kept.contains(device)) {
                let notice = filter.notice(device, counted.len());
                hidden.push(Hidden { index: device.index, variable: filter.variable, notice });
            }
            rest.extend(kept);
            visible = rest;
        }
        for device in visible.iter().filter(|device| self.hides_integrated && device.kind == DeviceKind::Integrated) {
            let notice = format!("{INTEGRATED_SWITCH} is off, which hides {}", device.name);
            hidden.push(Hidden { index: device.index, variable: INTEGRATED_SWITCH, notice });
        }
        hidden.sort_by_key(|hidden| hidden.index);
        hidden
    }

    /// The devices that llama.cpp calls `Vulkan0`, `Vulkan1` and so on: those that its variable lists, or else the GPUs in
    /// Vulkan's order.
    pub(super) fn in_llama_cpp<'a>(&self, devices: &'a [DeviceInfo]) -> Vec<&'a DeviceInfo> {
        if let Some(filter) = self.filters.iter().find(|filter| filter.vendor.is_none()) {
            let at = |place| devices.iter().find(|device| device.vulkan_indices.contains(&place));
            return filter.places().map_while(at).collect();
        }
        let mut gpus = Vec::from_iter(devices.iter().filter(|gpu| gpu.is_hardware() && !gpu.vulkan_indices.is_empty()));
        gpus.sort_by_key(|gpu| gpu.vulkan_indices.first());
        gpus
    }
}

impl Filter {
    fn counts(&self, device: &DeviceInfo) -> bool {
        self.vendor.is_none_or(|vendor| device.is_hardware() && Vendor::from_id(device.vendor_id) == Some(vendor))
    }

    fn entries(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim)
    }

    /// Its entries as places in Vulkan's list.
    fn places(&self) -> impl Iterator<Item = usize> {
        self.entries().flat_map(str::split_whitespace).map_while(|word| word.parse().ok())
    }

    /// The cards that stay visible, in the variable's order.
    fn keep<'a>(&self, cards: &[&'a DeviceInfo]) -> Vec<&'a DeviceInfo> {
        let Some(vendor) = self.vendor else {
            let places = Vec::from_iter(self.places());
            // The variable says nothing of a device that is not Vulkan's.
            let is_listed = |card: &&DeviceInfo| {
                card.vulkan_indices.is_empty() || card.vulkan_indices.iter().any(|place| places.contains(place))
            };
            return cards.iter().copied().filter(is_listed).collect();
        };
        // As in ROCm and CUDA, the first entry that is unknown, ambiguous or repeated ends the list.
        let mut kept = Vec::new();
        for entry in self.entries() {
            match find_card(entry, vendor, cards) {
                Some(card) if !kept.contains(&card) => kept.push(card),
                _ => break,
            }
        }
        kept
    }

    fn notice(&self, device: &DeviceInfo, counted: usize) -> String {
        let said = format!("{}={:?} hides {}", self.variable, self.value, device.name);
        // A maker's own order cannot be learnt without its SDK, so say which one was taken.
        let by_number = counted > 1 && self.entries().any(|entry| entry.parse::<usize>().is_ok());
        match self.vendor {
            Some(vendor) if by_number => format!("{said} (counting {} cards in PCI order)", vendor.name()),
            _ => said,
        }
    }
}

fn find_card<'a>(entry: &str, vendor: Vendor, cards: &[&'a DeviceInfo]) -> Option<&'a DeviceInfo> {
    if !entry.to_ascii_uppercase().starts_with("GPU-") {
        return cards.get(entry.parse::<usize>().ok()?).copied();
    }
    let id = |card: &DeviceInfo| match vendor {
        Vendor::Amd => card.rocm_id.clone(),
        _ => card.uuid.map(|uuid| uuid.to_string()),
    };
    let mut matches = cards.iter().filter(|card| id(card).is_some_and(|id| id_starts_with(&id, entry)));
    matches.next().filter(|_| matches.next().is_none()).copied()
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::DeviceKind::{self, *};
    use super::super::{PciAddress, Uuid};
    use super::*;

    /// Ranked, with Vulkan's order the reverse. A card's UUID is its bus number sixteen times.
    pub fn workstation() -> Vec<DeviceInfo> {
        let cards: [(&str, DeviceKind, u32, u8, Option<&str>); 6] = [
            ("NVIDIA GeForce RTX 4060", Discrete, 0x10de, 0x21, None),
            ("NVIDIA GeForce RTX 3090", Discrete, 0x10de, 0x20, None),
            ("AMD Radeon RX 7900 XTX", Discrete, 0x1002, 0x03, Some("GPU-4b2c1a9f8d3e6f7a")),
            ("AMD Radeon 680M", Integrated, 0x1002, 0x64, None),
            ("Intel(R) Iris(R) Xe Graphics", Integrated, 0x8086, 0xa0, None),
            ("llvmpipe (LLVM 15.0.6, 256 bits)", Software, 0x10005, 0, None),
        ];
        let device =
            |(index, (name, kind, vendor_id, bus, rocm_id)): (usize, (_, _, _, u8, Option<&str>))| DeviceInfo {
                index,
                vendor_id,
                vulkan_indices: vec![5 - index],
                pci_address: PciAddress::new(0, bus.into(), 0, 0),
                uuid: Uuid::new([bus; 16]),
                rocm_id: rocm_id.map(String::from),
                ..DeviceInfo::example(name, kind, Vec::new())
            };
        cards.into_iter().enumerate().map(device).collect()
    }

    /// From `NAME=value` pairs with semicolons between them.
    pub fn variables(text: &str) -> Visibility {
        Visibility::from_variables(|name| {
            text.split(';').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
        })
    }

    #[test]
    fn each_variable_hides_its_own_makers_cards() {
        for (set, expected) in [
            ("", &[][..]),
            ("CUDA_VISIBLE_DEVICES=", &[0, 1]),
            ("CUDA_VISIBLE_DEVICES=-1", &[0, 1]),
            ("CUDA_VISIBLE_DEVICES=0", &[0]),
            ("CUDA_VISIBLE_DEVICES=1, 0", &[]),
            ("CUDA_VISIBLE_DEVICES=1,7,0", &[1]),
            ("CUDA_VISIBLE_DEVICES=GPU-21212121-21", &[1]),
            ("CUDA_VISIBLE_DEVICES=GPU-2", &[0, 1]),
            ("CUDA_VISIBLE_DEVICES=GPU-", &[0, 1]),
            ("ROCR_VISIBLE_DEVICES=1", &[2]),
            ("ROCR_VISIBLE_DEVICES=0,0,1", &[3]),
            ("ROCR_VISIBLE_DEVICES=gpu-4B2C", &[3]),
            ("ROCR_VISIBLE_DEVICES=GPU-XX", &[2, 3]),
            ("ROCR_VISIBLE_DEVICES=GPU-0303", &[2, 3]),
            ("HIP_VISIBLE_DEVICES=0", &[3]),
            ("ROCR_VISIBLE_DEVICES=1,0;HIP_VISIBLE_DEVICES=0", &[2]),
            ("ROCR_VISIBLE_DEVICES=1;HIP_VISIBLE_DEVICES=1", &[2, 3]),
            ("ROCM_VISIBLE_DEVICES=-1", &[]),
            ("GGML_VK_VISIBLE_DEVICES=", &[0, 1, 2, 3, 4, 5]),
            ("GGML_VK_VISIBLE_DEVICES=1,5 0", &[1, 2, 3]),
            ("GGML_VK_VISIBLE_DEVICES=4,5;CUDA_VISIBLE_DEVICES=1", &[1, 2, 3, 4, 5]),
        ] {
            let hidden: Vec<usize> = variables(set).hidden(&workstation()).iter().map(|hidden| hidden.index).collect();
            assert_eq!(hidden, expected, "{set}");
        }
    }

    #[test]
    fn a_list_of_vulkan_devices_hides_no_other_back_ends() {
        let metal = DeviceInfo { vulkan_indices: Vec::new(), ..DeviceInfo::example("M1", Integrated, Vec::new()) };
        assert!(variables("GGML_VK_VISIBLE_DEVICES=3").hidden(&[metal]).is_empty());
    }

    #[test]
    fn notices_name_the_variable_and_the_card() {
        let visibility = variables("CUDA_VISIBLE_DEVICES=0,\x1b[2J;ROCM_VISIBLE_DEVICES=0");
        assert_eq!(
            visibility.notices(&workstation()),
            [
                "CUDA_VISIBLE_DEVICES=\"0,\\u{1b}[2J\" hides NVIDIA GeForce RTX 4060 \
                 (counting NVIDIA cards in PCI order)",
                "ROCM_VISIBLE_DEVICES does nothing; the name is ROCR_VISIBLE_DEVICES",
            ]
        );
        assert_eq!(visibility.hidden_by(&workstation(), 0), Some("CUDA_VISIBLE_DEVICES"));
        assert_eq!(visibility.hidden_by(&workstation(), 1), None);
    }
}
