//! Chooses kernels on the user's own GPU: checks each candidate, times those that are right, and remembers.

mod race;
mod store;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Kernel;

use self::race::fastest;
pub use self::store::Store;
use self::store::digest;
use super::cache::Cache;
use super::check::{Group, KernelCheck, Subject};
use super::choose::{MatmulStyle, Styles};
use super::executor::Executor;
use super::schedule::Mode;
use crate::{Error, Result};

/// After this, no further candidate is compiled, unless none has been right. Timing takes about a second more.
const PATIENCE: Duration = Duration::from_millis(3500);
/// Enough to fill a large GPU, and few enough to be quick on a small one.
const TIMED_TOKENS: usize = 256;

pub enum Progress<'a> {
    Step { done: usize, total: usize },
    Dropped(&'a KernelCheck),
    NotSaved(&'a std::io::Error),
}

/// What tuning needs beside the executor.
pub struct Tuning<'a> {
    pub file: &'a Gguf,
    /// Any session's, which is left holding rubbish.
    pub cache: &'a mut Cache,
    pub store: &'a mut Store,
    pub tell: &'a dyn Fn(Progress<'_>) -> Result<()>,
}

impl Executor {
    /// Uses the `forced` matmul style, if there is one. With `tuning`, checks every kernel and times the other styles.
    pub fn choose_kernels(&mut self, forced: Option<MatmulStyle>, tuning: Option<Tuning<'_>>) -> Result<()> {
        let mut candidates = Styles::worth_timing(&self.context.profile);
        if let Some(matmul) = forced {
            self.styles.matmul = matmul;
            candidates[1] = vec![self.styles];
            if !self.styles.is_supported(&self.context.profile) {
                return Err(Error::InvalidOption(format!("{} has no cooperative matrices", self.context.info.name)));
            }
        }
        let Some(mut tuning) = tuning else { return Ok(()) };
        self.pipelines.keep_compiled(&self.context, tuning.store.pipelines());
        let tuned = tuning.run(self, candidates);
        let saved = tuning.store.save(|| tuned.as_ref().ok().and_then(|()| self.pipelines.compiled_data()));
        tuned.and(saved.or_else(|cause| (tuning.tell)(Progress::NotSaved(&cause))))
    }
}

impl Tuning<'_> {
    /// Sets the executor's styles. `candidates` are for mat-vec and for matmul, each with the rule's choice first.
    fn run(&mut self, executor: &mut Executor, candidates: [Vec<Styles>; 2]) -> Result<()> {
        const GROUPS: [Group; 2] = [Group::MatVec, Group::Matmul];
        let started = Instant::now();
        let shapes = GROUPS.map(|group| executor.subjects(group, executor.styles));
        let key = digest(&(shapes.iter().flatten().map(Subject::kernels).collect::<Vec<_>>(), &candidates));
        let remembered = self.store.styles(key).filter(|styles| styles.is_supported(&executor.context.profile));

        // The two groups take turns, so that each gets its share of the time.
        let turns = (0..candidates.iter().map(Vec::len).max().unwrap_or(0)).flat_map(|turn| [(0, turn), (1, turn)]);
        let turns: Vec<_> = turns.filter_map(|(group, turn)| Some((group, *candidates[group].get(turn)?))).collect();
        let total = turns.len() + 2;
        if let Some(wrong) = self.first_wrong(executor, Group::Fixed, executor.styles, 0, total)? {
            return Err(unusable(executor, &wrong));
        }
        if let Some(styles) = remembered {
            executor.styles = styles;
            return Ok(());
        }

        let (mut right, mut last_wrong) = ([Vec::new(), Vec::new()], None);
        for (done, (group, styles)) in turns.into_iter().enumerate() {
            if started.elapsed() > PATIENCE && !right[group].is_empty() {
                continue;
            }
            match self.first_wrong(executor, GROUPS[group], styles, done + 1, total)? {
                Some(wrong) => (self.tell)(Progress::Dropped(last_wrong.insert(wrong)))?,
                None => right[group].push(styles),
            }
        }
        if let Some(wrong) = last_wrong.filter(|_| right.iter().any(Vec::is_empty)) {
            return Err(unusable(executor, &wrong));
        }
        (self.tell)(Progress::Step { done: total - 1, total })?;
        let tokens = TIMED_TOKENS.min(executor.capacity.batch);
        right[1].truncate(if Mode::of(tokens) == Mode::Many { usize::MAX } else { 1 });
        let matvec = fastest(executor, self.cache, &right[0], 1)?.matvec;
        let styles = Styles { matvec, matmul: fastest(executor, self.cache, &right[1], tokens)?.matmul };
        self.store.set_styles(key, styles);
        executor.styles = styles;
        Ok(())
    }

    /// Checks those of a group's kernels that have not passed on this device before.
    fn first_wrong(
        &mut self,
        executor: &mut Executor,
        group: Group,
        styles: Styles,
        done: usize,
        total: usize,
    ) -> Result<Option<KernelCheck>> {
        let mut subjects = executor.subjects(group, styles);
        subjects.retain(|subject| !self.store.has_passed(digest(&subject.kernels())));
        if subjects.is_empty() {
            return Ok(None);
        }
        (self.tell)(Progress::Step { done, total })?;
        // A compiler that fails can take the device with it. Then this load is over, but the next can go round.
        let all = digest(&subjects.iter().map(Subject::kernels).collect::<Vec<_>>());
        let uncompiled = KernelCheck {
            kernel: format!("compiling {}", subjects[0].kernels().pop().map_or("", Kernel::name)),
            error: 1.0,
            tolerance: 0.0,
        };
        if self.store.has_broken(all) {
            return Ok(Some(uncompiled));
        }
        match executor.pipelines.compile(&executor.context, subjects.iter().flat_map(Subject::kernels)) {
            Err(Error::Device { .. }) => return Ok(Some(uncompiled)),
            Err(Error::DeviceLost { device }) if group != Group::Fixed => {
                self.store.set_broken(all);
                let cause = format!("it was lost while {}; run this again to use another variant", uncompiled.kernel);
                return Err(Error::Device { device, cause });
            }
            compiled => compiled?,
        }
        let checks = executor.check(&subjects, self.file, self.cache)?;
        for (subject, _) in subjects.iter().zip(&checks).filter(|(_, check)| check.passed()) {
            self.store.set_passed(digest(&subject.kernels()));
        }
        Ok(checks.into_iter().find(|check| !check.passed()))
    }
}

fn unusable(executor: &Executor, wrong: &KernelCheck) -> Error {
    let cause = format!("it computes wrong results ({}); update its driver, or use another device", wrong.kernel);
    Error::Device { device: executor.context.info.name.clone(), cause }
}
