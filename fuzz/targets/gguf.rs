//! A GGUF file, to a program, to its layout on a GPU and to a plan. The last two bytes choose the machine.

#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use onecopy::fuzzing::{any_shape, check_header, kinds, small_shape};
use onecopy::{Format, Gguf, Header};
use onecopy_fuzz::header::EditableHeader;
use onecopy_fuzz::{Dice, accepted, mutate, sow, words_in};
use onecopy_loader::gguf::{Metadata, Writer};

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| words_in(&["engine/src/families", "engine/src/program"]));

fuzz_target!(init: sow("gguf", seeds()), |bytes: &[u8]| run(bytes));
fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| { mutate(buffer, size, most, seed, change) });

fn run(bytes: &[u8]) {
    let Some(header) = accepted(Header::parse(bytes)) else { return };
    header.metadata().entries();
    if let Some(file) = accepted(Gguf::from_bytes(bytes.to_vec())) {
        for tensor in header.tensors() {
            file.read(tensor, 0, &mut vec![0; tensor.bytes as usize]).expect("a whole file has all of its tensors");
        }
    }
    accepted(check_header(&header, u16::from_le_bytes(*bytes.last_chunk().unwrap()).into()));
}

fn change(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let header = Header::parse(bytes).ok()?;
    let family = header.metadata().get("general.architecture").ok()??;
    let (mut edited, mut machine) = (EditableHeader::of(&header), *bytes.last_chunk()?);
    match dice.below(24) {
        0..8 => edited.change_key(dice, &format!("{family}."), &WORDS),
        8..13 => edited.change_tensor(dice, &WORDS)?,
        13..18 => edited.resize(dice)?,
        18 => edited.add_layer(dice)?,
        19 => edited.rename(family, dice.any(&[kinds(), vec!["gptoss"]].concat())),
        20 => edited = EditableHeader::of(any_shape(&mut dice.0).build().ok()?.header()),
        _ => machine = [dice.below(256) as u8, dice.below(256) as u8],
    }
    Some([edited.bytes(), machine.into()].concat())
}

/// The header of a small model of each kind, and a whole file with a tensor of each format.
fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let mut keys = Metadata::default();
    keys.set("general.alignment", 8_u32).set("split.count", 1_u32).set("tokenizer.ggml.tokens", vec!["a", "b"]);
    let tensors = Format::ALL.iter().map(|&format| (format.name(), [format.block_weights() as u64], format));
    let mut writer = Writer::new(Vec::new(), &keys, tensors).unwrap();
    Format::ALL.iter().for_each(|format| writer.write_all(&vec![1; format.block_bytes()]).unwrap());
    let header = |kind| [EditableHeader::of(small_shape(kind).build().unwrap().header()).bytes(), vec![0; 2]].concat();
    kinds().into_iter().map(header).chain([writer.finish().unwrap()])
}
