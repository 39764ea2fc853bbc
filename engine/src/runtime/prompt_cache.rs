//! What a model's pages on disk depend on, and the RAM that they pass through.

use std::collections::BTreeMap;

use onecopy_loader::gguf::Gguf;

use crate::plan::Plan;
use crate::program::{CacheType, Capacity, Program};
use crate::state::{Disk, ModelKey};
use crate::{Error, Options, Projector, Result, cpu};

/// The bytes of each tensor that go into the key. They tell files apart where the system's stamps can be forged.
const SAMPLE_BYTES: u64 = 256;

/// The key covers the release, the file and its projector, the program with its RoPE, the cache's type, and where each layer's pages are,
/// since a GPU and the CPU lay them out differently.
pub fn open(options: &Options, file: &Gguf, program: &Program, plan: &Plan) -> Result<Option<Disk>> {
    let Some((folder, most_bytes)) = options.prompt_cache.clone() else { return Ok(None) };
    let stamps = file.opened_stamps();
    if stamps.is_empty() {
        return Err(Error::InvalidOption("prompts are kept on disk only for a model that is a file".into()));
    }
    let (projector, mut samples) =
        (if let Projector::File(own) = &options.projector { Some(&**own) } else { None }, Vec::new());
    for file in [file].into_iter().chain(projector) {
        for tensor in file.header().tensors() {
            let mut sample = vec![0; SAMPLE_BYTES.min(tensor.bytes) as usize];
            file.read(tensor, 0, &mut sample)?;
            samples.extend(sample);
        }
    }
    let stages = program.all_stages().zip(&plan.placement.targets);
    let layout = stages.flat_map(|(stage, target)| {
        stage.ops.iter().filter_map(move |op| Some((op.keeping(plan.capacity())?, target)))
    });
    let description = (
        env!("CARGO_PKG_VERSION"),
        stamps,
        projector.map(Gguf::opened_stamps),
        options.image_tokens,
        program,
        plan.cache_type,
        Vec::from_iter(layout),
    );
    Ok(Some(Disk::open(folder.join("v1"), most_bytes, ModelKey::new(description, &samples))))
}

/// The RAM for one page that is being read and one that is being written.
pub fn transit_bytes(program: &Program, cache_type: CacheType) -> u64 {
    // Pages are largest at a short context, where windows share theirs with the other layers.
    let (capacity, mut pages) = (Capacity::whole(1, 1, cache_type), BTreeMap::new());
    let each = (0..program.all_stages().count()).filter_map(|stage| cpu::stage_bytes(program, stage, capacity).page);
    each.for_each(|(keeping, bytes)| *pages.entry(keeping).or_insert(0) += bytes);
    2 * pages.into_values().max().unwrap_or(0)
}
