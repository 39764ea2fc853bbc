//! The ids by which people and drivers name a card.

use std::fmt;

use serde::{Serialize, Serializer};

/// The makers whose cards need a driver or a variable of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Vendor {
    Amd = 0x1002,
    Nvidia = 0x10de,
    Intel = 0x8086,
}

impl Vendor {
    pub fn from_id(id: u32) -> Option<Self> {
        [Self::Amd, Self::Nvidia, Self::Intel].into_iter().find(|&vendor| vendor as u32 == id)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Amd => "AMD",
            Self::Nvidia => "NVIDIA",
            Self::Intel => "Intel",
        }
    }
}

/// A place on the PCI bus, written `0000:64:00.0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl PciAddress {
    pub(super) fn new(domain: u32, bus: u32, device: u32, function: u32) -> Option<Self> {
        // The first function of the first bus is the host bridge, so a driver that answers so knows no address.
        let known = (domain, bus, device, function) != (0, 0, 0, 0);
        (known && bus < 256 && device < 32 && function < 8).then_some(Self { domain, bus, device, function })
    }

    /// Reads the spellings of sysfs (`0000:64:00.0`), lspci (`64:00.0`) and nvidia-smi (`00000000:64:00.0`).
    pub(super) fn parse(text: &str) -> Option<Self> {
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        let (slot, function) = text.split_once('.')?;
        let (bus, device) = slot.rsplit_once(':')?;
        let (domain, bus) = bus.split_once(':').unwrap_or(("0", bus));
        Self::new(hex(domain)?, hex(bus)?, hex(device)?, hex(function)?)
    }

    /// AMD's drivers make a card's UUID of its address, as four little-endian words.
    pub(super) fn from_amd_uuid(uuid: Uuid) -> Option<Self> {
        let [domain, bus, device, function] = bytemuck::cast::<_, [u32; 4]>(uuid.0).map(u32::from_le);
        Self::new(domain, bus, device, function).filter(|_| domain <= 0xffff)
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Vulkan's id for a device, written as 32 hexadecimal digits in five groups.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Uuid([u8; 16]);

impl Uuid {
    /// Zeros are what a driver leaves when it has no id.
    #[cfg(any(vulkan, test))]
    pub(super) fn new(bytes: [u8; 16]) -> Option<Self> {
        (bytes != [0; 16]).then_some(Self(bytes))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, byte) in self.0.iter().enumerate() {
            let dash = if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl Serialize for Uuid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Whether `id` starts with the digits of `prefix`. Letter case, dashes and a leading `GPU-` count in neither.
pub(super) fn id_starts_with(id: &str, prefix: &str) -> bool {
    let digits = |text: &str| {
        let text = text.to_ascii_lowercase();
        text.strip_prefix("gpu-").unwrap_or(&text).replace('-', "")
    };
    let prefix = digits(prefix);
    !prefix.is_empty() && digits(id).starts_with(&prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_each_tool_writes_them() {
        for text in ["0000:c4:00.1", "c4:00.1", "00000000:C4:00.1"] {
            assert_eq!(PciAddress::parse(text).unwrap().to_string(), "0000:c4:00.1");
        }
        assert_eq!(PciAddress::parse("10000:e1:00.0").unwrap().to_string(), "10000:e1:00.0");
        for text in ["", "c4", "c4:00", "c4:20.0", "100:00.0", "c4:00.8", "0:0:c4:00.0", "00:00.0", "é:00.0"] {
            assert_eq!(PciAddress::parse(text), None, "{text}");
        }
    }

    #[test]
    fn an_amd_uuid_holds_the_address() {
        let mut bytes = [0; 16];
        bytes[4] = 0xc6;
        let uuid = Uuid::new(bytes).unwrap();
        assert_eq!(uuid.to_string(), "00000000-c600-0000-0000-000000000000");
        assert_eq!(PciAddress::from_amd_uuid(uuid), PciAddress::parse("c6:00.0"));
        assert_eq!(PciAddress::from_amd_uuid(Uuid::new([3; 16]).unwrap()), None);
    }
}
