use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;
use onecopy_shaders::Matrices;

use super::store::digest;
use super::{Progress, Setback, Store, Tuning};
use crate::gpu::check::tests::{CAPACITY, as_hardware, as_software, bench};
use crate::gpu::check::{Group, Workbench};
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::styles::{AttentionStyle, MatmulStyle, Styles};
use crate::synthetic::Shape;

fn small(profile: Profile) -> Workbench {
    bench(profile, &Shape::awkward(Format::Q8_0, Format::Q8_0), CAPACITY)
}

fn tune(bench: &mut Workbench, folder: &Path) -> Result<Vec<&'static str>, Setback> {
    tune_within(Duration::MAX, bench, folder)
}

/// Returns the kinds of event, each once.
fn tune_within(patience: Duration, bench: &mut Workbench, folder: &Path) -> Result<Vec<&'static str>, Setback> {
    let events = RefCell::new(Vec::new());
    let tell = |progress: Progress<'_>| {
        events.borrow_mut().push(match progress {
            Progress::Step { .. } => "step",
            Progress::Dropped(_) => "dropped",
            Progress::NotSaved(_) => "not saved",
        });
        Ok(())
    };
    let store = &mut Store::open(Some(folder), &bench.executor.context.info);
    bench.executor.choose_kernels(None, Some(Tuning { file: &bench.file, store, tell: &tell, patience }))?;
    let mut events = events.into_inner();
    events.sort_unstable();
    events.dedup();
    Ok(events)
}

#[test]
fn tuning_is_remembered_and_its_files_cannot_do_harm() {
    let folder = tempfile::tempdir().unwrap();
    let (mut first, mut second) = (small(as_software()), small(as_software()));
    assert_eq!(tune(&mut first, folder.path()).unwrap(), ["step"]);
    assert!(tune(&mut second, folder.path()).unwrap().is_empty());
    assert_eq!(first.executor.styles, second.executor.styles);

    let files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.extension().unwrap() != "lock").collect();
    assert_eq!(files.len(), 2, "{files:?}");
    for file in &files {
        let bytes = std::fs::read(file).unwrap();
        std::fs::write(file, &bytes[..bytes.len() - 3]).unwrap();
    }
    assert_eq!(Store::open(Some(folder.path()), &first.executor.context.info).pipelines(), None);
    assert_eq!(tune(&mut first, folder.path()).unwrap(), ["step"]);
    assert_eq!(tune(&mut first, &files[0].join("under a file")).unwrap(), ["not saved", "step"]);

    let mut updated = first.executor.context.info.clone();
    assert!(Store::open(Some(folder.path()), &updated).pipelines().is_some());
    updated.driver.version.push('1');
    assert_eq!(Store::open(Some(folder.path()), &updated).pipelines(), None);

    // A device that claims matrices which it was not opened with, so that the rule's own choice fails.
    let mut claims = small(Profile { cooperative: None, ..as_software() });
    let profile = &mut Arc::get_mut(&mut claims.executor.context).unwrap().profile;
    (profile.half_sums, profile.fast_dot4) = (false, true);
    (profile.software, profile.cooperative) =
        (false, Some(Matrices { height: 16, side: 16, subgroup: 64, stages_words: false }));
    claims.executor.styles = Styles::by_rule(profile);
    assert_eq!(tune(&mut claims, folder.path()).unwrap(), ["dropped", "step"]);
    assert_ne!(claims.executor.styles.matmul, MatmulStyle::Cooperative);
    assert_eq!(claims.executor.styles.attention, AttentionStyle::Portable);
}

#[test]
fn two_that_tune_at_once_keep_what_each_learnt() {
    let (folder, bench) = (tempfile::tempdir().unwrap(), small(as_software()));
    let open = || Store::open(Some(folder.path()), &bench.executor.context.info);
    let (mut first, mut second) = (open(), open());
    first.set_broken(1);
    second.set_passed(2);
    [first, second].iter().for_each(|store| assert!(store.save(|| None).unwrap()));
    assert!(open().has_broken(1) && open().has_passed(2));
}

#[test]
fn a_device_with_no_right_variant_is_refused() {
    let mut bench = small(as_software());
    bench.file = Arc::new(Gguf::generated(bench.file.header().clone(), |_, _, into| into.fill(0x11)));
    let error = tune(&mut bench, tempfile::tempdir().unwrap().path()).unwrap_err();
    assert!(format!("{error:?}").contains("fails a check (embed q8_0)"), "{error:?}");
}

#[test]
fn a_tuning_that_ran_out_of_time_goes_on_at_the_next_load() {
    let (folder, mut bench) = (tempfile::tempdir().unwrap(), small(as_software()));
    let rule = bench.executor.styles;
    let mut load = |patience| {
        bench.executor.styles = rule;
        tune_within(patience, &mut bench, folder.path()).unwrap()
    };
    assert_eq!([load(Duration::ZERO), load(Duration::MAX), load(Duration::ZERO)], [&["step"][..], &["step"], &[]]);
}

/// A process that dies in a try leaves its suspect behind. So, for a moment, does one that is still tuning.
#[test]
fn a_suspect_is_avoided_until_it_is_acquitted_or_no_other_is_left() {
    let (folder, mut bench) = (tempfile::tempdir().unwrap(), small(as_software()));
    let (rule, info) = (bench.executor.styles, bench.executor.context.info.clone());
    let open = || Store::open(Some(folder.path()), &info);
    let mut load = || {
        bench.executor.styles = rule;
        (tune(&mut bench, folder.path()).unwrap(), bench.executor.styles.matmul)
    };
    let mut other = open();
    other.suspect("narrow matmul");
    assert_eq!(load(), (vec!["dropped", "step"], MatmulStyle::Portable));
    assert_eq!(load(), (vec!["dropped"], MatmulStyle::Portable));

    other.suspect("portable matmul");
    assert_eq!(load(), (vec!["step"], MatmulStyle::Narrow));
    assert_eq!(["narrow matmul", "portable matmul"].map(|name| open().suspected_since(name).is_some()), [false, true]);

    other.acquit("portable matmul");
    assert_eq!([load().0, load().0], [&["step"][..], &[]]);
}

#[test]
fn hardware_tries_narrow_tiles_only_when_no_other_matmul_is_left() {
    let profile = Profile { cooperative: None, fast_dot4: false, ..as_hardware() };
    let (folder, mut bench) = (tempfile::tempdir().unwrap(), small(profile));
    let (rule, info) = (bench.executor.styles, bench.executor.context.info.clone());
    let open = || Store::open(Some(folder.path()), &info);
    let narrow = bench.executor.subjects(Group::Matmul, Styles { matmul: MatmulStyle::Narrow, ..rule });
    let is_narrow_checked = || narrow.iter().any(|subject| open().has_passed(digest(&subject.kernels())));
    let mut load = || {
        bench.executor.styles = rule;
        (tune(&mut bench, folder.path()).unwrap().contains(&"step"), bench.executor.styles.matmul)
    };
    // Leaving out two mat-vec styles saves compiling them.
    let mut other = open();
    other.suspect("deep mat-vec");
    other.suspect("whole mat-vec");
    assert_eq!([load(), load()], [(true, MatmulStyle::Portable), (false, MatmulStyle::Portable)]);
    assert!(!is_narrow_checked());

    // The second load takes narrow from the tuning file.
    other.suspect("portable matmul");
    assert_eq!([load(), load()], [(true, MatmulStyle::Narrow), (false, MatmulStyle::Narrow)]);
    assert!(is_narrow_checked());
}
