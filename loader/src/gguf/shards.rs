//! A model in several files, as `llama-gguf-split` writes it.
//!
//! Each shard is a GGUF file with some of the tensors and three `split.*` keys. The first has all the other keys.

use std::collections::{BTreeMap, HashMap};

use super::header::MAX_TENSORS;
use super::reader::Allowance;
use super::{Header, Tensor};
use crate::{Error, Result};

/// A shard's file name, such as `model-00002-of-00003.gguf`, with or without folders before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ShardName<'a> {
    stem: &'a str,
    /// The shard's number, counted from 1.
    number: usize,
    count: usize,
    extension: &'a str,
}

impl<'a> ShardName<'a> {
    /// Parses a shard's name, or gives `None` for any other name.
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |digits: &str| {
            (digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit())).then(|| digits.parse().ok())?
        };
        let (before, after) = name.rsplit_once("-of-")?;
        let ((stem, number), (count, extension)) = (before.rsplit_once('-')?, after.split_at_checked(5)?);
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        let is_extension = extension.is_empty() || extension.starts_with('.') && !extension.contains(['/', '\\']);
        (is_extension && (1..=count).contains(&number)).then_some(Self { stem, number, count, extension })
    }

    /// The names of all of the model's shards, in order.
    pub fn siblings(self) -> impl ExactSizeIterator<Item = String> + 'a {
        let Self { stem, count, extension, .. } = self;
        (1..count + 1).map(move |number| format!("{stem}-{number:05}-of-{count:05}{extension}"))
    }
}

/// A file's place in its model, by its keys.
#[derive(Debug, Clone, Copy)]
pub(super) struct Split {
    /// The shard's number, counted from 1.
    pub number: usize,
    pub count: usize,
    /// The number of tensors in all the shards.
    tensors: usize,
}

impl Split {
    /// The place that a header claims, or `None` for a whole model. `llama-gguf-split --merge` leaves the keys in, with
    /// a count of 0.
    pub fn of(header: &Header) -> Result<Option<Self>> {
        let keys = header.metadata();
        let Some(count @ 2..) = keys.get::<u32>("split.count")? else { return Ok(None) };
        let (index, tensors): (u32, u32) = (keys.require("split.no")?, keys.require("split.tensors.count")?);
        if index >= count {
            return Err(Error::Malformed(format!("split.no is {index}, and split.count only {count}")));
        }
        Ok(Some(Self { number: index as usize + 1, count: count as usize, tensors: tensors as usize }))
    }

    /// Refuses a shard that is not the one that its name says.
    pub fn check_name(self, name: &str) -> Result<()> {
        let Self { number, count, .. } = self;
        match ShardName::parse(name) {
            Some(named) if (named.number, named.count) != (number, count) => {
                Err(Error::Shards(format!("{name:?} is really shard {number} of {count}")))
            }
            _ => Ok(()),
        }
    }
}

impl Header {
    /// One model's header from those of all its files, in any order, each with a name for errors. A whole model's
    /// header, alone, is returned as it is. Nothing is taken from `files` after the first that does not belong.
    ///
    /// [`Tensor::shard`] is then a place in `files`.
    #[doc(hidden)]
    pub fn join<E: From<Error>>(files: impl ExactSizeIterator<Item = Result<(String, Self), E>>) -> Result<Self, E> {
        let mut shards = Shards { count: files.len(), by_number: BTreeMap::new() };
        let mut tensors = Allowance::new("tensors in its shards", MAX_TENSORS);
        for (place, file) in files.enumerate() {
            let (name, header) = file?;
            tensors.spend(header.tensors().len() as u64)?;
            match Split::of(&header).map_err(|cause| cause.in_shard(&name))? {
                Some(split @ Split { number: 1, .. }) => shards.add(Shard { name, place, split, header })?,
                Some(split) => shards.add(Shard { name, place, split, header: header.without_metadata() })?,
                None if shards.count == 1 => return Ok(header),
                None => return Err(Error::Shards(format!("{name:?} is not a shard")).into()),
            }
        }
        Ok(shards.merge()?)
    }
}

struct Shard {
    name: String,
    place: usize,
    split: Split,
    header: Header,
}

struct Shards {
    count: usize,
    by_number: BTreeMap<usize, Shard>,
}

impl Shards {
    fn add(&mut self, shard: Shard) -> Result<()> {
        let (name, Split { number, count, tensors }) = (&shard.name, shard.split);
        shard.split.check_name(name)?;
        let why = match (self.by_number.get(&number), self.by_number.values().next()) {
            _ if count != self.count => format!("{name:?} is one of {count} shards, not of {}", self.count),
            (Some(twin), _) => format!("{:?} and {name:?} are both shard {number}", twin.name),
            (_, Some(other)) if other.split.tensors != tensors => format!(
                "{name:?} is from a model of {tensors} tensors, and {:?} from one of {}",
                other.name, other.split.tensors
            ),
            _ => {
                self.by_number.insert(number, shard);
                return Ok(());
            }
        };
        Err(Error::Shards(why))
    }

    fn merge(mut self) -> Result<Header> {
        let (mut tensors, mut holders) = (Vec::new(), HashMap::new());
        for shard in self.by_number.values() {
            for tensor in shard.header.tensors() {
                if let Some(other) = holders.insert(&tensor.name, &shard.name) {
                    let why = format!("{other:?} and {:?} both have tensor {:?}", shard.name, tensor.name);
                    return Err(Error::Shards(why));
                }
                tensors.push(Tensor { shard: shard.place, ..tensor.clone() });
            }
        }
        let (_, first) = self.by_number.pop_first().ok_or_else(|| Error::Shards("there are none".into()))?;
        if tensors.len() != first.split.tensors {
            let (name, expected) = (first.name, first.split.tensors);
            return Err(Error::Shards(format!("they have {} tensors, and {name:?} expects {expected}", tensors.len())));
        }
        if tensors.iter().try_fold(0, |sum: u64, tensor| sum.checked_add(tensor.bytes)).is_none() {
            return Err(Error::Malformed("the shards' tensors are impossibly large".into()));
        }
        first.header.with_tensors(tensors)
    }
}
