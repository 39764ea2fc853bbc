use onecopy_loader::gguf::TensorType;
use onecopy_loader::quant::Format;
use serde_json::Value;

use crate::support::data;

fn unhex(text: &Value) -> Vec<u8> {
    let text = text.as_str().unwrap();
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn every_format_decodes_as_the_gguf_package_does() {
    for &format in Format::ALL {
        let recorded: Value = serde_json::from_str(&data(&format!("quant/{format}.json"))).unwrap();
        assert_eq!(TensorType(recorded["type"].as_u64().unwrap() as u32).format(), Some(format));
        assert_eq!(recorded["block_weights"], format.block_weights(), "{format}");
        assert_eq!(recorded["block_bytes"], format.block_bytes(), "{format}");

        let blocks = unhex(&recorded["blocks"]);
        let expected: Vec<_> =
            unhex(&recorded["values"]).as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect();
        assert_eq!(format.bytes_for(expected.len()), blocks.len(), "{format}");
        let mut values = vec![f32::NAN; expected.len()];
        format.decode(&blocks, &mut values);
        assert_eq!(values, expected, "{format}");
    }
}

/// The blocks and the hash are those of `sweep_hash` in `record/quant.py`.
#[test]
fn every_entry_of_a_codebook_decodes_as_the_gguf_package_does() {
    for &format in Format::ALL.iter().filter(|format| format.codebook().is_some()) {
        let next =
            |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
        let bytes = std::iter::successors(next(&1), next).map(|state| (state >> 56) as u8);
        let mut values = vec![0.0; 1024 * format.block_weights()];
        format.decode(&Vec::from_iter(bytes.take(1024 * format.block_bytes())), &mut values);
        let finite = values.into_iter().filter(|value| value.is_finite()).map(f32::to_bits);
        let hash = finite.fold(0x811c_9dc5, |hash: u32, bits| (hash ^ bits ^ bits >> 16).wrapping_mul(0x0100_0193));
        let recorded: Value = serde_json::from_str(&data(&format!("quant/{format}.json"))).unwrap();
        assert_eq!(recorded["sweep_hash"], hash, "{format}");
    }
}

#[test]
#[should_panic(expected = "unequal blocks")]
fn part_of_a_block_is_not_decoded() {
    Format::Q8_0.decode(&[0; 35], &mut [0.0; 32]);
}
