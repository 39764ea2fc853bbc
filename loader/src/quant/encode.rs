use half::f16;

use super::Format;

impl Format {
    /// Stores finite `values` in this format, or `None` if it has no encoder: F32, F16 and Q8_0 have one.
    ///
    /// # Panics
    /// If `values` are not whole blocks.
    pub fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        assert!(values.len().is_multiple_of(self.block_weights()), "unequal blocks");
        Some(match self {
            Self::F32 => each_block(values, |&[value]| value.to_le_bytes()),
            Self::F16 => each_block(values, |&[value]| f16::from_f32(value).to_le_bytes()),
            Self::Q8_0 => each_block(values, q8_0),
            _ => return None,
        })
    }
}

fn each_block<const BYTES: usize, const WEIGHTS: usize>(
    values: &[f32],
    encode: impl Fn(&[f32; WEIGHTS]) -> [u8; BYTES],
) -> Vec<u8> {
    values.as_chunks().0.iter().map(encode).collect::<Vec<_>>().into_flattened()
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    let d = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
    // Multiplying by the inverse of the unrounded scale is what makes the bytes equal to other encoders'.
    let inverse = 1.0 / d;
    if inverse.is_finite() {
        for (q, value) in block[2..].iter_mut().zip(values) {
            // `round`, without its library call on CPUs that lack the instruction.
            *q = ((value * inverse + 0.5_f32.next_down().copysign(*value)) as i8).cast_unsigned();
        }
    }
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records of 32 f32 values and their 34 bytes, from `tests/data/record_q8_0.py`.
    const RECORDED: &[u8] = include_bytes!("../../tests/data/q8_0_encoded.bin");

    #[test]
    fn q8_0_equals_the_gguf_package() {
        assert_eq!(RECORDED.len(), 64 * (128 + 34));
        for record in RECORDED.chunks(128 + 34) {
            let mut values = [0.0; 32];
            Format::F32.decode(&record[..128], &mut values);
            assert_eq!(Format::Q8_0.encode(&values).unwrap(), record[128..], "{values:?}");
        }
    }

    #[test]
    fn f16_rounds_ties_to_even() {
        let bytes = Format::F16.encode(&[2049.0, 2051.0, -0.5]).unwrap();
        assert_eq!(bytes, [0x00, 0x68, 0x02, 0x68, 0x00, 0xb8]);
    }
}
