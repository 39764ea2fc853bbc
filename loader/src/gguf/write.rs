use std::collections::VecDeque;
use std::io::{self, Read, Write};

use gguf_rs_lib::format::{self as raw, GGUFValueType};

use super::{Metadata, Value};
use crate::quant::Format;

/// Writes a version 3 file front to back, holding none of its tensor data. Keys are sorted, so the same input always
/// gives the same bytes.
///
/// The tensors' bytes go through [`Write`], in the order listed and in pieces of any size; padding is added here.
///
/// ```
/// use std::io::Write;
/// use onecopy_loader::gguf::{Header, Metadata, Writer};
/// use onecopy_loader::quant::Format;
///
/// let mut metadata = Metadata::default();
/// metadata.set("general.architecture", "llama").set("llama.block_count", 1_u32);
/// let mut writer = Writer::new(Vec::new(), &metadata, [("output_norm.weight", [2], Format::F32)])?;
/// writer.write_all(&Format::F32.encode(&[1.0, 0.5]).unwrap())?;
/// let file = writer.finish()?;
/// assert_eq!(Header::parse(&file)?.tensors()[0].bytes, 8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    unwritten: VecDeque<Unwritten>,
}

#[derive(Debug)]
struct Unwritten {
    name: String,
    bytes: u64,
    padding: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the header. Each tensor is a name, its dimensions (innermost first) and its format.
    pub fn new(
        mut out: W,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<Vec<u64>>, Format)>,
    ) -> io::Result<Self> {
        let alignment = metadata.alignment().map_err(invalid)?;
        let (mut listing, mut count, mut offset) = (Vec::new(), 0, 0);
        let mut unwritten = VecDeque::new();
        for (name, dims, format) in tensors {
            let info = raw::TensorInfo::new(name.into(), dims.into(), format.tensor_type().0, offset);
            let refused = |why: &dyn std::fmt::Display| invalid(format!("tensor {:?}: {why}", info.name));
            // Writing the entry also checks that the rows are whole blocks and that the size fits in 64 bits.
            info.write_to(&mut listing).map_err(|error| refused(&error))?;
            let bytes = info.element_count() / format.block_weights() as u64 * format.block_bytes() as u64;
            let next = offset.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(alignment));
            let next = next.ok_or_else(|| refused(&"it is impossibly large"))?;
            if bytes > 0 {
                unwritten.push_back(Unwritten { name: info.name, bytes, padding: next - offset - bytes });
            }
            (count, offset) = (count + 1, next);
        }

        let (mut header, entries) = (Vec::new(), metadata.entries());
        raw::GGUFHeader::new(count, entries.len() as u64).write_to(&mut header).map_err(invalid)?;
        // The keys are written one by one, since `raw::Metadata` refuses to write a key with a hyphen, as all of
        // gpt-oss's have.
        for (key, value) in entries {
            header.extend((key.len() as u64).to_le_bytes());
            header.extend(key.as_bytes());
            header.extend((value.kind() as u32).to_le_bytes());
            value.to_raw().write_to(&mut header).map_err(invalid)?;
        }
        header.append(&mut listing);
        header.resize(header.len().next_multiple_of(alignment as usize), 0);
        out.write_all(&header)?;
        Ok(Self { out, unwritten })
    }

    /// Checks that every tensor was written in full, flushes, and returns the destination.
    pub fn finish(mut self) -> io::Result<W> {
        if let Some(tensor) = self.unwritten.front() {
            return Err(invalid(format!("tensor {:?} lacks {} bytes", tensor.name, tensor.bytes)));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let tensor = self.unwritten.front_mut().ok_or_else(|| invalid("more bytes than the tensors hold"))?;
        let written = self.out.write(&bytes[..tensor.bytes.min(bytes.len() as u64) as usize])?;
        tensor.bytes -= written as u64;
        if tensor.bytes == 0 {
            io::copy(&mut io::repeat(0).take(tensor.padding), &mut self.out)?;
            self.unwritten.pop_front();
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.to_string())
}

impl Metadata {
    /// Sets `key` to a number, a truth value, a string or a `Vec` of one of those.
    pub fn set(&mut self, key: impl Into<String>, value: impl IntoValue) -> &mut Self {
        self.insert(key, value.into_value());
        self
    }
}

/// A Rust type that can be stored as a metadata value.
pub trait IntoValue {
    /// The value, with the GGUF type of the same name.
    fn into_value(self) -> Value;
}

macro_rules! into_value {
    ($($rust:ty => $kind:ident),*) => {$(
        impl IntoValue for $rust {
            fn into_value(self) -> Value {
                Value::$kind(self.into())
            }
        }

        impl IntoValue for Vec<$rust> {
            fn into_value(self) -> Value {
                Value::array(GGUFValueType::$kind, self.into_iter().map(IntoValue::into_value))
            }
        }
    )*};
}

into_value!(u8 => U8, u32 => U32, i32 => I32, f32 => F32, bool => Bool, String => String, &str => String);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::Header;

    const TENSORS: [(&str, &[u64], Format); 3] =
        [("a", &[3], Format::F32), ("empty", &[0], Format::F16), ("b", &[32, 2], Format::Q8_0)];

    fn file(metadata: &Metadata, piece: usize) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new(), metadata, TENSORS).unwrap();
        (1..=80).collect::<Vec<u8>>().chunks(piece).for_each(|piece| writer.write_all(piece).unwrap());
        writer.finish().unwrap()
    }

    #[test]
    fn tensors_land_where_the_header_says_whatever_the_pieces() {
        for alignment in [32, 64_u32] {
            let mut metadata = Metadata::default();
            metadata.set("general.alignment", alignment).set("words", vec!["x", "y"]);
            let bytes = file(&metadata, 80);
            assert_eq!(bytes, file(&metadata, 7));
            let header = Header::parse(&bytes).unwrap();
            assert_eq!(header.metadata().require::<Vec<&str>>("words").unwrap(), ["x", "y"]);
            for (name, expected) in [("a", 1..=12), ("b", 13..=80)] {
                let tensor = header.tensor(name).unwrap();
                assert_eq!(bytes[tensor.offset as usize..][..tensor.bytes as usize], expected.collect::<Vec<u8>>());
            }
        }
    }

    #[test]
    fn the_order_in_which_keys_were_set_does_not_matter() {
        let (mut forward, mut backward) = (Metadata::default(), Metadata::default());
        for key in 0..20_u32 {
            forward.set(format!("key.{key}"), key);
            backward.set(format!("key.{}", 19 - key), 19 - key);
        }
        assert_eq!(file(&forward, 80), file(&backward, 80));
    }

    #[test]
    fn a_wrong_amount_of_data_is_an_error() {
        let start = || Writer::new(Vec::new(), &Metadata::default(), TENSORS).unwrap();
        let mut short = start();
        short.write_all(&[0; 79]).unwrap();
        assert_eq!(short.finish().unwrap_err().to_string(), "tensor \"b\" lacks 1 bytes");
        assert_eq!(start().write_all(&[0; 81]).unwrap_err().to_string(), "more bytes than the tensors hold");
    }

    #[test]
    fn impossible_shapes_are_refused_by_name() {
        for dims in [[33, 1], [1 << 40, 1 << 40]] {
            let error = Writer::new(Vec::new(), &Metadata::default(), [("odd", dims, Format::Q8_0)]).unwrap_err();
            assert!(error.to_string().starts_with("tensor \"odd\""), "{error}");
        }
    }
}
