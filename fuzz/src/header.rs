//! A GGUF header taken apart, so that it can be changed and still parse.

use std::mem::discriminant;

use onecopy_loader::gguf::{Header, IntoValue, Metadata, TensorType, Value};

use crate::Dice;

#[derive(Clone)]
struct Tensor {
    name: String,
    dims: Vec<u64>,
    kind: TensorType,
}

pub struct EditableHeader {
    keys: Vec<(String, Value)>,
    tensors: Vec<Tensor>,
}

impl EditableHeader {
    pub fn of_keys(metadata: &Metadata) -> Self {
        let keys = metadata.entries().into_iter().map(|(key, value)| (key.to_owned(), value.clone()));
        Self { keys: keys.collect(), tensors: Vec::new() }
    }

    pub fn of(header: &Header) -> Self {
        let tensors = header.tensors().iter();
        let tensors = tensors.map(|each| Tensor { name: each.name.clone(), dims: each.dims.clone(), kind: each.kind });
        Self { tensors: tensors.collect(), ..Self::of_keys(header.metadata()) }
    }

    /// Unlike the loader's writer, this refuses nothing.
    pub fn bytes(&self) -> Vec<u8> {
        let counts = [self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes());
        let (mut bytes, mut offset) = ([&b"GGUF\x03\0\0\0"[..], &counts.concat()].concat(), 0_u64);
        for (key, value) in &self.keys {
            let (kind, value) = encode(value);
            bytes.extend([string(key), kind.to_le_bytes().into(), value].concat());
        }
        for Tensor { name, dims, kind } in &self.tensors {
            bytes.extend(string(name).into_iter().chain((dims.len() as u32).to_le_bytes()));
            bytes.extend(dims.iter().flat_map(|side| side.to_le_bytes()));
            bytes.extend(kind.0.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
            // No type takes more than 8 bytes for a weight, and gaps are allowed.
            let most = dims.iter().fold(8_u64, |product, &side| product.wrapping_mul(side));
            offset = offset.wrapping_add(most).wrapping_add(255) & !255;
        }
        bytes
    }

    /// Removes, adds or alters a key. A new key is one of `words`, or one of them after `prefix`.
    pub fn change_key(&mut self, dice: &mut Dice, prefix: &str, words: &[String]) {
        let at = dice.below(self.keys.len());
        match dice.below(8) {
            0 if at < self.keys.len() => drop(self.keys.remove(at)),
            1..6 if at < self.keys.len() => alter(&mut self.keys[at].1, dice, words),
            _ => {
                let key = [dice.any(&[prefix, prefix, ""]), &dice.any(words)].concat();
                self.keys.retain(|(other, _)| *other != key);
                self.keys.push((key, any_value(dice, words)));
            }
        }
    }

    /// Removes, adds or alters a tensor, or those of its name in every layer.
    pub fn change_tensor(&mut self, dice: &mut Dice, words: &[String]) -> Option<()> {
        let chosen = self.tensors.get(dice.below(self.tensors.len()))?.clone();
        let (own, in_all) = (in_layer(&chosen.name).1, dice.one_in(2));
        let is_chosen = |each: &Tensor| each.name == chosen.name || in_all && in_layer(&each.name).1 == own;
        let (mut changed, others): (Vec<_>, _) = self.tensors.drain(..).partition(is_chosen);
        self.tensors = others;
        let (side, size, kind) = (dice.below(chosen.dims.len() + 1), dice.size(), TensorType(dice.below(42) as u32));
        let name = match dice.below(3) {
            0 => own.replace("weight", "bias"),
            _ => dice.any(words) + dice.any(&["", ".weight", ".weight", ".bias"]),
        };
        let change = dice.below(8);
        if change < 3 {
            self.tensors.extend_from_slice(&changed);
        }
        for Tensor { name: whole, dims, kind: own_kind } in &mut changed {
            match change {
                0..4 => *whole = [in_layer(whole).0, &name].concat(),
                4 if side < dims.len() => dims[side] = size,
                4 => dims.push(size),
                _ => *own_kind = kind,
            }
            // A bias has a value for each row.
            if change < 2 && dims.len() > 1 {
                dims.remove(0);
                *own_kind = TensorType(0);
            }
        }
        self.tensors.extend(changed.into_iter().filter(|_| change != 7));
        Some(())
    }

    /// Changes a size in every key and shape that has it, and in some of its multiples, so that they may still agree.
    pub fn resize(&mut self, dice: &mut Dice) -> Option<()> {
        let sides = self.tensors.iter().flat_map(|tensor| tensor.dims.clone());
        let mut sizes = Vec::from_iter(self.keys.iter().filter_map(|(_, value)| size_in(value)).chain(sides));
        sizes.sort_unstable();
        sizes.dedup();
        let (from, to) = (*sizes.get(dice.below(sizes.len())).filter(|&&size| size > 0)?, dice.size());
        sizes.retain(|&size| size == from || size.is_multiple_of(from) && dice.one_in(2));
        let resized = |size: u64| sizes.contains(&size).then(|| (size / from).wrapping_mul(to));
        for side in self.tensors.iter_mut().flat_map(|tensor| &mut tensor.dims) {
            *side = resized(*side).unwrap_or(*side);
        }
        for (_, value) in &mut self.keys {
            if let Some(size) = size_in(value).and_then(resized) {
                *value = Value::U64(size);
            }
        }
        Some(())
    }

    /// Appends a copy of one layer.
    pub fn add_layer(&mut self, dice: &mut Dice) -> Option<()> {
        let (_, count) = self.keys.iter_mut().find(|(key, _)| key.ends_with(".block_count"))?;
        let layers = size_in(count).filter(|&layers| layers < 64)? as usize;
        *count = Value::U64(layers as u64 + 1);
        let original = format!("blk.{}.", dice.below(layers));
        let copy = |each: &Tensor| {
            Some(Tensor { name: format!("blk.{layers}.{}", each.name.strip_prefix(&original)?), ..each.clone() })
        };
        self.tensors.extend(Vec::from_iter(self.tensors.iter().filter_map(copy)));
        Some(())
    }

    /// Gives it another family's name, in the keys too.
    pub fn rename(&mut self, from: &str, to: &str) {
        for (key, value) in &mut self.keys {
            *key = key.strip_prefix(from).map_or(key.clone(), |rest| [to, rest].concat());
            if *value == from.into_value() {
                *value = to.into_value();
            }
        }
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The number of a value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::U32(number) => (4, number.to_le_bytes().into()),
        Value::I32(number) => (5, number.to_le_bytes().into()),
        Value::F32(number) => (6, number.to_le_bytes().into()),
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(text) => (8, string(text)),
        Value::Array(array) => {
            let kind = array.values.first().map_or(8, |item| encode(item).0);
            let mut bytes = [&kind.to_le_bytes()[..], &(array.values.len() as u64).to_le_bytes()].concat();
            array.values.iter().for_each(|item| bytes.extend(encode(item).1));
            (9, bytes)
        }
        Value::U64(number) => (10, number.to_le_bytes().into()),
        Value::F64(number) => (12, number.to_le_bytes().into()),
        other => (11, (other.as_integer().unwrap() as i64).to_le_bytes().into()),
    }
}

fn size_in(value: &Value) -> Option<u64> {
    value.as_integer()?.try_into().ok()
}

/// `blk.3.` or nothing, and the rest of the name.
fn in_layer(name: &str) -> (&str, &str) {
    name.split_at(name.strip_prefix("blk.").and_then(|rest| rest.find('.')).map_or(0, |dot| dot + "blk..".len()))
}

/// Mostly to another value of its type.
fn alter(value: &mut Value, dice: &mut Dice, words: &[String]) {
    if dice.one_in(8) {
        return *value = any_value(dice, words);
    }
    match value {
        Value::Array(array) if !array.values.is_empty() => {
            let items = &mut array.values;
            let (at, mut item) = (dice.below(items.len()), dice.any(items));
            alter(&mut item, dice, words);
            match dice.below(4) {
                _ if discriminant(&item) != discriminant(&items[0]) => items.truncate(at),
                0 => drop(items.remove(at)),
                1 => items.push(item),
                _ => items[at] = item,
            }
        }
        Value::String(text) => *text = dice.text(text, words),
        Value::Bool(truth) => *truth = !*truth,
        Value::F32(number) => *number = any_number(dice),
        Value::I32(number) => *number = dice.size() as i32,
        Value::U32(number) => *number = dice.size() as u32,
        _ => *value = any_value(dice, words),
    }
}

fn any_number(dice: &mut Dice) -> f32 {
    dice.any(&[0.0, -0.0, -1.0, 0.5, 1.0, 8.0, 1e-45, 1e-30, 1e30, f32::MAX, f32::INFINITY, f32::NAN])
}

fn any_value(dice: &mut Dice, words: &[String]) -> Value {
    match dice.below(10) {
        0 => any_number(dice).into_value(),
        1 => dice.one_in(2).into_value(),
        2 => dice.text("", words).into_value(),
        3 => Vec::from_iter((0..dice.below(6)).map(|_| dice.size() as u32)).into_value(),
        4 => Vec::from_iter((0..dice.below(6)).map(|_| dice.one_in(2))).into_value(),
        5 => Value::U64(dice.size()),
        6 => dice.any(&[Value::I64(-1), Value::F64(1e300)]),
        _ => (dice.size() as u32).into_value(),
    }
}
