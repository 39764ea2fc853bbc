//! Runs of stages that are on one executor.

use std::ops::Range;

use crate::plan::Target;

pub type Segments = Vec<(Target, Range<usize>)>;

pub fn segments(targets: &[Target]) -> Segments {
    runs(targets).map(|(&target, stages)| (target, stages)).collect()
}

/// Where `stage` runs, and the end of its run there.
pub fn run_of(segments: &Segments, stage: usize) -> (Target, usize) {
    let (target, run) = &segments[segments.partition_point(|(_, run)| run.end <= stage)];
    (*target, run.end)
}

/// Each run of equal `values`, with its indices.
pub fn runs<T: PartialEq>(values: &[T]) -> impl Iterator<Item = (&T, Range<usize>)> {
    values.chunk_by(PartialEq::eq).scan(0, |end, run| {
        *end += run.len();
        Some((&run[0], *end - run.len()..*end))
    })
}
