//! Whole machines, as trees of files.

use std::os::unix::fs::MetadataExt;

use Problem::*;
use Severity::*;

use super::*;
use crate::device::visibility::tests::{variables, workstation};
use crate::platform::linux::tests::fake;

const DOCKER: &str = "/.dockerenv";
const KUBERNETES: &str = "/proc/self/mountinfo = 900 800 0:60 / / rw - overlay overlay rw,lowerdir=/a";
const BRIDGE: &str = "/sys/bus/pci/devices/0000:00:00.0/class = 0x060000";
const NODE: &str = "/dev/dri/renderD128";
const MESA: &str = "/usr/share/vulkan/icd.d/radeon_icd.x86_64.json";
const NVIDIA_NODES: &str = "/dev/nvidiactl
    /dev/nvidia0
    /proc/driver/nvidia/gpus/0000:21:00.0/information = Model: RTX 4060|Device Minor: \t 0";
const NVIDIA_GRAPHICS: &str = "/usr/lib/x86_64-linux-gnu/libGLX_nvidia.so.0";
const NVIDIA_MANIFEST: &str = "/etc/vulkan/icd.d/nvidia_icd.json";
const X_LIBRARIES: &str = "/usr/lib64/libEGL.so.1\n/usr/lib64/libXext.so.6";

// Places in `workstation()`.
const RTX_4060: usize = 0;
const RADEON_680M: usize = 3;
const LLVMPIPE: usize = 5;

fn card(bus: &str, ids: &str, driver: &str, node: u32) -> String {
    let (at, (vendor, device)) = (format!("/sys/bus/pci/devices/0000:{bus}:00.0"), ids.split_once(':').unwrap());
    let bound = format!("{at}/driver -> ../../../bus/pci/drivers/{driver}\n{at}/drm/renderD{node}/dev");
    let bound = if driver.is_empty() { "" } else { &bound };
    format!("{at}/class = 0x030000\n{at}/vendor = 0x{vendor}\n{at}/device = 0x{device}\n{bound}")
}

fn radeon(driver: &str) -> String {
    card("64", "1002:1681", driver, 128)
}

fn geforce(driver: &str) -> String {
    card("21", "10de:28a0", driver, 129)
}

fn examine(tree: &[&str], devices: &[DeviceInfo], has_loader: bool, set: &str) -> Diagnosis {
    let (system, _files) = fake(&tree.join("\n"));
    let visibility = variables(set);
    let evidence = Evidence::new(devices, &visibility, system.cards(), has_loader);
    let findings = linux::examine(&system, &evidence);
    evidence.conclude(findings)
}

fn offering(indices: &[usize]) -> Vec<DeviceInfo> {
    indices.iter().map(|&index| workstation().swap_remove(index)).collect()
}

/// `words` must be in the first finding.
#[track_caller]
fn check(diagnosis: Diagnosis, expected: &[(Severity, Problem)], words: &str) {
    let found: Vec<_> = diagnosis.findings.iter().map(|finding| (finding.severity, finding.problem)).collect();
    assert_eq!(found, expected, "{diagnosis:#?}");
    let Finding { cause, fix, severity, .. } = &diagnosis.findings[0];
    assert!(format!("{cause}; {fix}").contains(words), "{cause}; {fix}");
    assert_eq!(diagnosis.leading_cause(), (*severity == Fault).then_some(cause.as_str()));
}

/// Vulkan offers only llvmpipe, and these are the faults.
#[track_caller]
fn check_faults(tree: &[&str], expected: &[Problem], words: &str) {
    let expected: Vec<_> = expected.iter().map(|&problem| (Fault, problem)).collect();
    check(examine(tree, &offering(&[LLVMPIPE]), true, ""), &expected, words);
}

#[test]
fn a_healthy_machine_has_no_findings() {
    let console = card("07", "1a03:2000", "ast", 130);
    let tree = [BRIDGE, &radeon("amdgpu"), &geforce("nvidia"), &console, NODE, "/dev/kfd", NVIDIA_NODES];
    let diagnosis = examine(&tree, &offering(&[RTX_4060, RADEON_680M, LLVMPIPE]), true, "");
    assert_eq!(diagnosis.findings, []);
    let cards: Vec<_> = diagnosis.cards.iter().flatten().map(|card| (card.label(), card.device)).collect();
    let expected = [
        ("display card 1a03:2000 at 0000:07:00.0".to_string(), None),
        ("NVIDIA card 10de:28a0 at 0000:21:00.0".to_string(), Some(RTX_4060)),
        ("AMD card 1002:1681 at 0000:64:00.0".to_string(), Some(RADEON_680M)),
    ];
    assert_eq!(cards, expected);
}

#[test]
fn a_container_needs_the_render_node() {
    let radeon = radeon("amdgpu");
    check_faults(&[DOCKER, &radeon, MESA, "/dev/kfd"], &[KfdWithoutDri], "--device /dev/dri");
    check_faults(&[KUBERNETES, "/dev/kfd"], &[KfdWithoutDri, NoDriver], "--device /dev/dri");
    check_faults(&[DOCKER, &radeon, MESA], &[NoDeviceNode], "not given /dev/dri for the AMD card");
    check_faults(&[DOCKER, &radeon, MESA, "/dev/dri/card0"], &[NoDeviceNode], "--device /dev/dri");
    check_faults(&[DOCKER, &radeon, MESA, "/dev/dri/renderD129"], &[NoDeviceNode], "--device /dev/dri/renderD128");
    check_faults(&[DOCKER], &[NoDeviceNode], "--device /dev/dri");
    check_faults(&[&radeon, MESA], &[NoDeviceNode], "nomodeset");

    let bare_image = examine(&[DOCKER, &radeon, "/dev/kfd"], &[], false, "");
    check(bare_image, &[(Fault, KfdWithoutDri), (Fault, NoLoader), (Fault, NoDriver)], "/dev/kfd is there without");
}

#[test]
fn a_refused_node_is_explained_with_its_groups_number() {
    let group = tempfile::tempfile().unwrap().metadata().unwrap().gid();
    let (radeon, denied) = (radeon("amdgpu"), "/dev/dri/renderD128 = 13");
    check_faults(&[DOCKER, &radeon, MESA, denied], &[NodeRefused], &format!("--group-add {group} "));
    check_faults(&[&radeon, MESA, denied], &[NodeRefused], &format!("usermod -aG {group} "));
    check_faults(&[denied], &[NodeRefused], &format!("belongs to group {group};"));
    check_faults(&[DOCKER, &radeon, MESA, "/dev/dri/renderD128 = 1"], &[NodeRefused], "not as a volume");
    check_faults(&[&radeon, MESA, "/dev/dri/renderD128 = 19"], &[NodeRefused], "No such device");
}

#[test]
fn nvidia_in_a_container_needs_each_piece() {
    let geforce = geforce("nvidia");
    let mut tree = vec![DOCKER, &geforce];
    for (problem, words, piece) in [
        (NoDeviceNode, "--gpus all", NVIDIA_NODES),
        (NvidiaGraphicsCapability, "NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics", NVIDIA_GRAPHICS),
        (NoDriver, "nvidia_icd.json into /etc/vulkan/icd.d", NVIDIA_MANIFEST),
        (MissingLibrary, "libEGL.so.1 and libXext.so.6", X_LIBRARIES),
        (NotOffered, "NVIDIA card 10de:28a0 at 0000:21:00.0", ""),
    ] {
        check_faults(&tree, &[problem], words);
        tree.push(piece);
    }
    check_faults(&[KUBERNETES, NVIDIA_NODES], &[NvidiaGraphicsCapability], "graphics");
}

#[test]
fn a_card_needs_both_of_its_drivers() {
    check_faults(&[&radeon("")], &[NoKernelDriver], "load amdgpu");
    check_faults(&[&radeon("radeon"), NODE, MESA], &[NoKernelDriver], "amdgpu.si_support=1");
    check_faults(&[&radeon("vfio-pci")], &[Reserved], "vfio-pci holds");
    check_faults(&[&radeon("amdgpu"), NODE], &[NoDriver], "mesa-vulkan-drivers");
    check_faults(&[&radeon("amdgpu"), NODE, MESA], &[NotOffered], "VK_LOADER_DEBUG");
    check_faults(&[&geforce("nvidia"), NVIDIA_NODES], &[NoDriver], "headless");
    check_faults(&[&geforce("nouveau"), "/dev/dri/renderD129"], &[NoDriver], "vulkan-nouveau");

    let tree = [&radeon("amdgpu"), NODE, MESA];
    check(examine(&tree, &[], false, ""), &[(Fault, NoLoader)], "libvulkan1");
    let restricted = examine(&tree, &offering(&[LLVMPIPE]), true, "VK_ICD_FILENAMES=/lvp.json");
    check(restricted, &[(Fault, DriversRestricted)], "unset VK_ICD_FILENAMES");
}

#[test]
fn beside_a_working_gpu_only_a_broken_card_is_a_fault() {
    let (radeon, devices) = (radeon("amdgpu"), offering(&[RADEON_680M]));
    let beside = |more: &[&str]| examine(&[&[radeon.as_str(), NODE], more].concat(), &devices, true, "");
    check(beside(&[&geforce("")]), &[(Fault, NoKernelDriver)], "Secure Boot");
    check(beside(&[&geforce("vfio-pci")]), &[(Warning, Reserved)], "virtual machines");
    check(beside(&[&geforce("nvidia"), DOCKER]), &[(Warning, NoDeviceNode)], "--gpus all");

    let tree = [DOCKER, &geforce("nvidia"), &card("20", "10de:2204", "nvidia", 130), NVIDIA_NODES];
    check(examine(&tree, &offering(&[RTX_4060]), true, ""), &[(Warning, NoDeviceNode)], "0000:20:00.0");
}

#[test]
fn wsl_is_sent_to_the_windows_build() {
    let kernel = "/proc/sys/kernel/osrelease = 6.6.87.2-microsoft-standard-WSL2";
    check_faults(&[kernel, "/dev/dxg"], &[WslWithoutDriver], "Windows build of onecopy, or install a Mesa");
    check_faults(&[kernel, DOCKER], &[WslWithoutDriver], "--device /dev/dxg");

    let mut dozen = offering(&[RTX_4060]);
    dozen[0].driver.translates = true;
    check(examine(&[kernel, "/dev/dxg"], &dozen, true, ""), &[(Warning, UnprovenDriver)], "translates");
}

#[test]
fn having_no_gpu_to_use_is_always_a_fault() {
    check_faults(&[BRIDGE], &[NoGpu], "firmware");
    check_faults(&[BRIDGE, DOCKER], &[NoGpu], "--device /dev/dri");
    check_faults(&[NODE], &[SoftwareOnly], "only a software device");
    check(examine(&[NODE], &[], true, ""), &[(Fault, NoDriver)], "no Vulkan driver");
    check(examine(&[BRIDGE], &[], false, ""), &[(Fault, NoGpu), (Fault, NoLoader)], "no GPU");
}

#[test]
fn variables_are_a_fault_when_they_leave_no_gpu() {
    let with = |indices: &[usize], set| examine(&[], &offering(indices), true, set);
    check(with(&[RTX_4060, LLVMPIPE], "CUDA_VISIBLE_DEVICES="), &[(Fault, Hidden)], "unset CUDA_VISIBLE_DEVICES");
    check(with(&[RTX_4060, RADEON_680M], "CUDA_VISIBLE_DEVICES="), &[(Warning, Hidden)], "RTX 4060");
    check(with(&[RADEON_680M], "ROCM_VISIBLE_DEVICES=0"), &[(Warning, MisspeltVariable)], "ROCR_VISIBLE_DEVICES");
}
