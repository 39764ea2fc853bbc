//! What Windows says of memory and of the devices on the PCI bus.

#![allow(unsafe_code, reason = "the standard library has no query for memory or devices")]

use std::{io, ptr};

use windows_sys::Win32::Devices::DeviceAndDriverInstallation::{
    CM_DRP_COMPATIBLEIDS, CM_DRP_SERVICE, CM_GETIDLIST_FILTER_ENUMERATOR, CM_GETIDLIST_FILTER_PRESENT,
    CM_Get_DevNode_Registry_PropertyW, CM_Get_Device_ID_List_SizeW, CM_Get_Device_ID_ListW, CM_LOCATE_DEVNODE_NORMAL,
    CM_Locate_DevNodeW, CR_SUCCESS,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::HostMemory;
use crate::{Error, Result};

/// A device as Windows's configuration manager describes it.
pub struct PciDevice {
    pub instance_id: String,
    pub compatible_ids: String,
    /// The name of its kernel driver, if it has one.
    pub service: Option<String>,
}

pub struct System;

impl System {
    pub fn real() -> Self {
        Self
    }

    pub fn host_memory(&self) -> Result<HostMemory> {
        let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
        // SAFETY: the structure is writable and states its own size.
        if unsafe { GlobalMemoryStatusEx(&mut status) } == 0 {
            return Err(Error::UnknownMemory(io::Error::last_os_error().to_string()));
        }
        // Windows refuses an allocation past its commit limit, however much RAM is idle.
        Ok(HostMemory { total: status.ullTotalPhys, available: status.ullAvailPhys.min(status.ullAvailPageFile) })
    }

    pub fn peak_resident_bytes(&self) -> Option<u64> {
        let size = size_of::<PROCESS_MEMORY_COUNTERS>() as u32;
        let mut counters = PROCESS_MEMORY_COUNTERS { cb: size, ..Default::default() };
        // SAFETY: a process's handle to itself is always valid, and the structure has the size given.
        let known = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) } != 0;
        known.then_some(counters.PeakWorkingSetSize as u64)
    }

    /// The devices on the PCI bus, with a driver or not, or `None` if the bus cannot be seen.
    pub fn pci_devices(&self) -> Option<Vec<PciDevice>> {
        let (bus, flags) = (windows_sys::w!("PCI"), CM_GETIDLIST_FILTER_ENUMERATOR | CM_GETIDLIST_FILTER_PRESENT);
        let mut length = 0;
        // SAFETY: the filter ends in a zero.
        succeeded(unsafe { CM_Get_Device_ID_List_SizeW(&mut length, bus, flags) })?;
        let mut ids = vec![0u16; length as usize];
        // SAFETY: the filter ends in a zero, and the buffer holds `length` characters.
        succeeded(unsafe { CM_Get_Device_ID_ListW(bus, ids.as_mut_ptr(), length, flags) })?;

        let describe = |id: &[u16]| {
            let terminated = [id, &[0]].concat();
            let mut node = 0;
            // SAFETY: the id ends in a zero.
            succeeded(unsafe { CM_Locate_DevNodeW(&mut node, terminated.as_ptr(), CM_LOCATE_DEVNODE_NORMAL) })?;
            Some(PciDevice {
                instance_id: String::from_utf16_lossy(id),
                compatible_ids: property(node, CM_DRP_COMPATIBLEIDS)?,
                service: property(node, CM_DRP_SERVICE),
            })
        };
        Some(ids.split(|&unit| unit == 0).filter(|id| !id.is_empty()).filter_map(describe).collect())
    }
}

/// A device's text property. The items of a list have zeros between them.
fn property(node: u32, which: u32) -> Option<String> {
    // Windows limits a list of ids to 64 items of 200 characters.
    let mut text = vec![0u16; 64 * 200 + 1];
    let mut bytes = size_of_val(text.as_slice()) as u32;
    // SAFETY: the buffer holds `bytes` bytes, and the type's pointer may be null.
    succeeded(unsafe {
        CM_Get_DevNode_Registry_PropertyW(node, which, ptr::null_mut(), text.as_mut_ptr().cast(), &mut bytes, 0)
    })?;
    Some(String::from_utf16_lossy(&text).trim_end_matches('\0').to_owned())
}

fn succeeded(status: u32) -> Option<()> {
    (status == CR_SUCCESS).then_some(())
}
