//! Chooses kernels on the user's own GPU: checks each candidate, times those that are right, and remembers.

mod race;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Kernel;

use self::race::Race;
pub use self::store::{Store, digest};
use super::check::{Group, KernelCheck, Subject};
use crate::gpu::execute::executor::Executor;
use crate::gpu::lower::launch::Mode;
use crate::gpu::lower::styles::{AttentionStyle, MatmulStyle, Styles};
use crate::platform::Instant;
use crate::{Error, Result};

/// What [`Tuning::patience`] is in a load. Timing takes about a second more.
pub const PATIENCE: Duration = Duration::from_millis(3500);
/// The tokens that matmul is timed on: enough to fill a large GPU, and few enough to be quick on a small one.
const TIMED_TOKENS: usize = 256;
const ROUNDS: usize = 3;

pub enum Progress<'a> {
    Step { done: usize, total: usize },
    Dropped(&'a KernelCheck),
    NotSaved(&'a std::io::Error),
}

/// What tuning needs beside the executor.
pub struct Tuning<'a> {
    pub file: &'a Gguf,
    pub store: &'a mut Store,
    pub tell: &'a dyn Fn(Progress<'_>) -> Result<()>,
    /// After this time, further candidates are left for the next load, unless none has been right.
    pub patience: Duration,
}

/// Why tuning did not finish.
#[derive(Debug)]
pub enum Setback {
    /// This variant lost the device or hung it. A load on a device that is opened anew goes on without it.
    Lost(KernelCheck, Error),
    Failed(Error),
}

impl Setback {
    pub fn into_error(self) -> Error {
        let (Self::Lost(_, error) | Self::Failed(error)) = self;
        error
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Executor {
    /// Uses the `forced` style for all of prefill, if there is one. With `tuning`, checks every kernel and times the
    /// other styles.
    pub fn choose_kernels(&mut self, forced: Option<MatmulStyle>, tuning: Option<Tuning<'_>>) -> Result<(), Setback> {
        let mut candidates = Styles::worth_timing(&self.context.profile);
        candidates[1].extend(Styles::last_resort(&self.context.profile));
        if let Some(matmul) = forced {
            self.styles = self.styles.forcing(matmul, &self.context.profile, &self.context.info.name)?;
            candidates[1] = vec![self.styles];
            candidates[2] = vec![self.styles];
        }
        let Some(mut tuning) = tuning else { return Ok(()) };
        self.pipelines.keep_compiled(&self.context, tuning.store.pipelines());
        let tuned = tuning.run(self, candidates);
        let saved = tuning.store.save(|| tuned.as_ref().ok().and_then(|()| self.pipelines.compiled_data()));
        if matches!(tuned, Err(Setback::Lost(..))) && !matches!(saved, Ok(true)) {
            tuning.store.keep_in_memory();
        }
        let told = saved.map(drop).or_else(|cause| (tuning.tell)(Progress::NotSaved(&cause)));
        tuned.and(told.map_err(Setback::Failed))
    }
}

impl Tuning<'_> {
    /// Sets the executor's styles. `candidates` are for each of [`Group::VARIED`], with the rule's choice first.
    fn run(&mut self, executor: &mut Executor, mut candidates: [Vec<Styles>; 3]) -> Result<(), Setback> {
        let started = Instant::now();
        let total = candidates.iter().map(Vec::len).sum::<usize>() + 2;
        if let Some(wrong) = self.first_wrong(executor, Group::Fixed, executor.styles, 0, total)? {
            return Err(unusable(executor, &wrong).into());
        }
        if !self.store.has_passed(digest(&Kernel::Halves)) {
            let check = executor.check_halves()?;
            if !check.passed() {
                return Err(unusable(executor, &check).into());
            }
            self.store.set_passed(digest(&Kernel::Halves));
        }
        let shapes = Group::VARIED.map(|group| executor.subjects(group, executor.styles));
        let shapes: Vec<_> = shapes.iter().flatten().map(Subject::kernels).collect();
        if self.recall(executor, digest(&(&shapes, &candidates))) {
            return Ok(());
        }
        // A choice that is made without the suspects has a key of its own, so it ends with the suspicion.
        let suspects = self.take_suspects(&mut candidates)?;
        let key = digest(&(&shapes, &candidates));
        if self.recall(executor, key) {
            return Ok(());
        }

        // The groups take turns, so that each gets its share of the time.
        let turns = (0..total).flat_map(|turn| [(0, turn), (1, turn), (2, turn)]);
        let turns = turns.filter_map(|(group, turn)| Some((group, *candidates[group].get(turn)?)));
        let (mut right, mut last_wrong, mut is_final) = ([const { Vec::new() }; 3], None, true);
        let last_resort = Styles::last_resort(&executor.context.profile);
        for (done, (group, styles)) in turns.chain(suspects.iter().copied()).enumerate() {
            // A suspect and the last resort are spares, which are tried only while their group has no right style.
            let is_spare = !candidates[group].contains(&styles) || Some(styles) == last_resort;
            let is_late =
                started.elapsed() > self.patience && !self.unchecked(executor, Group::VARIED[group], styles).is_empty();
            if (is_spare || is_late) && !right[group].is_empty() {
                is_final &= is_spare;
                continue;
            }
            match self.first_wrong(executor, Group::VARIED[group], styles, done + 1, total)? {
                Some(wrong) => (self.tell)(Progress::Dropped(last_wrong.insert(wrong)))?,
                None => right[group].push(styles),
            }
        }
        if let Some(wrong) = last_wrong.filter(|_| right.iter().any(Vec::is_empty)) {
            return Err(unusable(executor, &wrong).into());
        }
        (self.tell)(Progress::Step { done: total - 1, total })?;
        let tokens = TIMED_TOKENS.min(executor.capacity.batch);
        if !Mode::of(tokens).is_matmul() {
            right[1..].iter_mut().for_each(|styles| styles.truncate(1));
        }
        // A race compiles whole layers, so no style that has been dropped may be left in use.
        executor.styles =
            Styles { matvec: right[0][0].matvec, matmul: right[1][0].matmul, attention: right[2][0].attention };
        executor.styles = Styles {
            matvec: self.fastest(executor, Group::MatVec, &right[0], 1)?.matvec,
            matmul: self.fastest(executor, Group::Matmul, &right[1], tokens)?.matmul,
            attention: self.fastest(executor, Group::Attention, &right[2], tokens)?.attention,
        };
        if is_final {
            self.store.set_styles(key, executor.styles);
        }
        Ok(())
    }

    /// Takes the styles that are stored under `key`, if there are any.
    fn recall(&self, executor: &mut Executor, key: u64) -> bool {
        let stored = self.store.styles(key).filter(|styles| styles.is_supported(&executor.context.profile));
        stored.inspect(|&styles| executor.styles = styles).is_some()
    }

    /// Removes the suspects, and returns each with its group's index. They are a last resort, the oldest first.
    fn take_suspects(&self, candidates: &mut [Vec<Styles>; 3]) -> Result<Vec<(usize, Styles)>> {
        let since = |group: usize, styles| self.store.suspected_since(&suspect(Group::VARIED[group], styles));
        let mut suspects = Vec::new();
        for (group, all) in candidates.iter_mut().enumerate() {
            suspects.extend(all.extract_if(.., |styles| since(group, *styles).is_some()).map(|styles| (group, styles)));
        }
        suspects.sort_by_key(|&(group, styles)| since(group, styles));
        let avoided = suspects.iter().filter(|(group, _)| !candidates[*group].is_empty());
        for name in BTreeSet::from_iter(avoided.map(|&(group, styles)| suspect(Group::VARIED[group], styles))) {
            (self.tell)(Progress::Dropped(&unfinished(&name)))?;
        }
        Ok(suspects)
    }

    /// The kernels of `group` that have not passed on this device before.
    fn unchecked(&self, executor: &Executor, group: Group, styles: Styles) -> Vec<Subject> {
        let mut subjects = executor.subjects(group, styles);
        subjects.retain(|subject| !self.store.has_passed(digest(&subject.kernels())));
        subjects
    }

    fn first_wrong(
        &mut self,
        executor: &mut Executor,
        group: Group,
        styles: Styles,
        done: usize,
        total: usize,
    ) -> Result<Option<KernelCheck>, Setback> {
        let subjects = self.unchecked(executor, group, styles);
        if subjects.is_empty() {
            return Ok(None);
        }
        (self.tell)(Progress::Step { done, total })?;
        let kernels_of =
            |group, styles| digest(&Vec::from_iter(executor.subjects(group, styles).iter().map(Subject::kernels)));
        let all = kernels_of(group, styles);
        // Each refusal costs the device, so a compiler that has refused the plainest matrices is not asked for others.
        let plainest = Styles { matmul: MatmulStyle::Cooperative, ..styles };
        let is_hopeless = uses_matrices(group, styles) && self.store.has_broken(kernels_of(Group::Matmul, plainest));
        let uncompiled = match group {
            Group::Fixed => failed("compiling the kernels that have no variants".into()),
            _ => failed(format!("compiling {}", variant(group, styles))),
        };
        if is_hopeless || self.store.has_broken(all) {
            return Ok(Some(uncompiled));
        }
        let tried = self.under_suspicion(group, styles, |own| {
            match executor.pipelines.compile(&executor.context, subjects.iter().flat_map(Subject::kernels)) {
                Ok(()) => executor.check(&subjects, own.file).map(Ok),
                Err(refusal) => Ok(Err(refusal)),
            }
        })?;
        let checks = match tried {
            Err(Error::Device { .. }) => return Ok(Some(uncompiled)),
            // wgpu takes a driver's refusal of a kernel for a lost device. These kernels would be refused again.
            Err(loss @ Error::DeviceLost { .. }) if group != Group::Fixed => {
                self.store.set_broken(all);
                return Err(Setback::Lost(uncompiled, loss));
            }
            checks => checks?,
        };
        for (subject, _) in subjects.iter().zip(&checks).filter(|(_, check)| check.passed()) {
            self.store.set_passed(digest(&subject.kernels()));
        }
        Ok(checks.into_iter().find(|check| !check.passed()))
    }

    fn fastest(
        &mut self,
        executor: &mut Executor,
        group: Group,
        right: &[Styles],
        tokens: usize,
    ) -> Result<Styles, Setback> {
        if let [only] = right {
            return Ok(*only);
        }
        let mut race = Race::new(executor, group, right, tokens)?;
        for (index, &styles) in right.iter().enumerate() {
            self.under_suspicion(group, styles, |_| race.run(executor, index))?;
        }
        // The candidates take turns, because a GPU's clock rises as it warms.
        for index in (0..right.len()).cycle().take((ROUNDS - 1) * right.len()) {
            race.run(executor, index)?;
        }
        Ok(right[race.winner()])
    }

    /// A variant is a suspect while it is tried. It stays one if the process dies, or the device fails.
    fn under_suspicion<T>(
        &mut self,
        group: Group,
        styles: Styles,
        attempt: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T, Setback> {
        if group == Group::Fixed {
            return Ok(attempt(self)?);
        }
        let name = suspect(group, styles);
        self.store.suspect(&name);
        match attempt(self) {
            Err(loss @ (Error::DeviceLost { .. } | Error::Device { .. })) => {
                Err(Setback::Lost(unfinished(&name), loss))
            }
            outcome => {
                self.store.acquit(&name);
                Ok(outcome?)
            }
        }
    }
}

fn uses_matrices(group: Group, styles: Styles) -> bool {
    match group {
        Group::Matmul => styles.matmul.is_cooperative(),
        Group::Attention => styles.attention == AttentionStyle::Cooperative,
        Group::MatVec | Group::Fixed => false,
    }
}

/// The name under which the tuning file suspects a variant. All that use cooperative matrices have one, since a driver
/// that crashes on some would crash a further start on each of the others.
fn suspect(group: Group, styles: Styles) -> String {
    if uses_matrices(group, styles) { "cooperative matrices".into() } else { variant(group, styles) }
}

/// A variant's name, such as `int8 matmul`.
fn variant(group: Group, styles: Styles) -> String {
    match group {
        Group::MatVec => format!("{:?} mat-vec", styles.matvec).to_lowercase(),
        Group::Attention => format!("{:?} attention", styles.attention).to_lowercase(),
        _ => format!("{:?} matmul", styles.matmul).to_lowercase(),
    }
}

fn failed(kernel: String) -> KernelCheck {
    KernelCheck { kernel, error: 1.0, tolerance: 0.0 }
}

fn unfinished(variant: &str) -> KernelCheck {
    failed(format!("{variant}, whose last try did not finish"))
}

fn unusable(executor: &Executor, wrong: &KernelCheck) -> Error {
    let cause = format!("it fails a check ({}); update its driver, or use another device", wrong.kernel);
    Error::Device { device: executor.context.info.name.clone(), cause }
}
