//! Where a kernel finds its formats' codebooks. Each is there once, in the order in which `formats` first need them.

use minijinja::{Value, context};

use crate::Decoder;

fn distinct(formats: impl Iterator<Item = &'static Decoder>) -> Vec<&'static Decoder> {
    let mut distinct = Vec::new();
    for format in formats {
        if format.codebook_words > 0 && !distinct.contains(&format) {
            distinct.push(format);
        }
    }
    distinct
}

/// The words in all of them.
pub fn words(formats: impl Iterator<Item = &'static Decoder>) -> u32 {
    distinct(formats).iter().map(|format| format.codebook_words).sum()
}

/// What `common/codebooks.wgsl` takes, or `false` if there are none.
pub fn constants(formats: impl Iterator<Item = &'static Decoder>, staged: bool) -> Value {
    let mut words = 0;
    let places = Vec::from_iter(distinct(formats).into_iter().map(|format| {
        words += format.codebook_words;
        context! { name => format.name.to_uppercase(), at => words - format.codebook_words }
    }));
    if places.is_empty() {
        false.into()
    } else {
        context! { places, words, staged }
    }
}
