use std::task::{Context, Poll, Waker};

use onecopy_loader::gguf::{Gguf, GgufStream, Header};
use onecopy_loader::quant::Format;
use onecopy_loader::{Error, Result};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{Draft, array, message, metadata, string};

const F32: u32 = 0;

fn stored(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    Gguf::open(stored(bytes))
}

/// A file with a `[256, 2]` tensor of each format, filled with the format's number. Also the header's length.
fn whole_file(formats: &[Format], version: u32, alignment: usize) -> (Vec<u8>, usize) {
    let keys = json!({"general.alignment": alignment, "name": "café", "flag": true, "half": 0.5, "list": ["a", ""]});
    let (mut draft, mut data) = (Draft::with_keys(&keys).raw_key("wide", 10, &7u64.to_le_bytes()), Vec::new());
    for format in formats {
        data.resize(data.len().next_multiple_of(alignment), 0xff);
        draft = draft.tensor(format.name(), &[256, 2], format.tensor_type().0, data.len() as u64);
        data.resize(data.len() + format.bytes_for(512), format.tensor_type().0 as u8);
    }
    let mut bytes = draft.bytes(version);
    let header_len = bytes.len();
    bytes.resize(header_len.next_multiple_of(alignment), 0xff);
    ([bytes, data].concat(), header_len)
}

#[test]
fn versions_2_and_3_are_read() {
    for (version, alignment) in [(2, 32), (3, 32), (3, 256)] {
        let file = stored(&whole_file(Format::ALL, version, alignment).0);
        let gguf = Gguf::open(&file).unwrap();
        let (header, keys) = (gguf.header(), gguf.header().metadata());
        assert_eq!(header.version(), version);
        assert_eq!(keys.require::<&str>("name").unwrap(), "café");
        assert!(keys.require::<bool>("flag").unwrap());
        assert_eq!(keys.require::<f32>("half").unwrap(), 0.5);
        assert_eq!(keys.require::<u32>("wide").unwrap(), 7);
        assert_eq!(keys.require::<Vec<&str>>("list").unwrap(), ["a", ""]);
        for &format in Format::ALL {
            let tensor = header.tensor(format.name()).unwrap();
            assert_eq!((&tensor.dims[..], tensor.kind.format()), (&[256, 2][..], Some(format)));
            let mut bytes = vec![0xaa; format.bytes_for(512)];
            gguf.read(tensor, 0, &mut bytes).unwrap();
            assert!(bytes.iter().all(|&byte| u32::from(byte) == tensor.kind.0), "{format}");
            assert!(message(gguf.read(tensor, 1, &mut bytes)).contains("passes the end"));
        }
    }
}

#[test]
fn bytes_in_memory_are_read_and_refused_as_a_file_is() {
    let (bytes, _) = whole_file(&[Format::Q4_K, Format::Q5_0], 3, 32);
    let gguf = Gguf::from_bytes(bytes.clone()).unwrap();
    assert_eq!(gguf.header().tensors(), open(&bytes).unwrap().header().tensors());
    for tensor in gguf.header().tensors() {
        let mut read = vec![0xaa; tensor.bytes as usize - 1];
        gguf.read(tensor, 1, &mut read).unwrap();
        assert!(read.iter().all(|&byte| u32::from(byte) == tensor.kind.0));
        assert!(message(gguf.read(tensor, 2, &mut read)).contains("passes the end"));
    }
    for len in 0..bytes.len() {
        assert_eq!(message(Gguf::from_bytes(bytes[..len].to_vec())), message(open(&bytes[..len])));
    }
    let shard = Draft::with_keys(&json!({"split.no": 1, "split.count": 3, "split.tensors.count": 0})).bytes(3);
    assert!(matches!(Gguf::from_bytes(shard), Err(Error::ShardInMemory { number: 2, count: 3, .. })));
}

#[test]
fn an_outline_lacks_only_the_vocabulary() {
    let keys = json!({
        "tokenizer.ggml.tokens": ["a", "", "café"], "tokenizer.ggml.scores": [0.5, 1.5, 2.5],
        "tokenizer.ggml.token_type": [1, 1, 1], "tokenizer.ggml.model": "llama", "llama.heads": [4, 2],
    });
    let mut bytes = Draft::with_keys(&keys).tensor("a", &[8], F32, 0).bytes(3);
    bytes.resize(bytes.len().next_multiple_of(32) + 32, 0);
    let outline = |bytes: &[u8]| Gguf::read_outline(&[stored(bytes).path().into()]);
    let header = outline(&bytes).unwrap();
    assert_eq!(header.tensors(), open(&bytes).unwrap().header().tensors());
    let kept = header.metadata().entries().into_iter().map(|(key, _)| key);
    assert_eq!(Vec::from_iter(kept), ["llama.heads", "tokenizer.ggml.model"]);
    for len in 0..bytes.len() {
        assert_eq!(message(outline(&bytes[..len])), message(open(&bytes[..len])));
    }
}

#[test]
fn a_second_reader_agrees() {
    // Named one by one, since gguf-rs has the wrong size for some other formats.
    let formats = [Format::F32, Format::F16, Format::Q5_0, Format::Q8_0, Format::Q4_K, Format::Q6_K];
    for (version, alignment) in [(2, 32), (3, 64)] {
        let file = stored(&whole_file(&formats, version, alignment).0);
        let ours = Gguf::read_header(&file).unwrap();
        let theirs = gguf_rs::get_gguf_container(file.path().to_str().unwrap()).unwrap().decode().unwrap();
        assert!(theirs.metadata().keys().eq(ours.metadata().entries().iter().map(|entry| entry.0)));
        assert_eq!(theirs.metadata()["name"], ours.metadata().require::<&str>("name").unwrap());
        assert_eq!(theirs.tensors().len(), ours.tensors().len());
        for (ours, other) in ours.tensors().iter().zip(theirs.tensors()) {
            assert_eq!((&ours.name, ours.kind.0, ours.bytes), (&other.name, other.kind, other.size));
            assert_eq!(ours.dims, other.shape[..other.n_dimensions as usize]);
            assert_eq!(ours.offset, theirs.data_offset() + other.offset);
        }
    }
}

#[test]
fn a_file_cut_at_any_length_is_called_truncated() {
    let (bytes, header_len) = whole_file(&[Format::Q4_K, Format::Q5_0], 3, 32);
    for len in 0..bytes.len() {
        match open(&bytes[..len]) {
            Err(Error::Empty) if len == 0 => {}
            Err(Error::TruncatedHeader) if (1..header_len).contains(&len) => {}
            Err(Error::Truncated { expected, actual, .. }) if len >= header_len => {
                assert_eq!((expected, actual), (bytes.len() as u64, len as u64));
            }
            other => panic!("at {len} bytes: {other:?}"),
        }
    }
    assert_eq!(Gguf::read_header(stored(&bytes[..header_len])).unwrap().data_end(), bytes.len() as u64);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let versioned = |version| open(&Draft::default().bytes(version));
    assert!(matches!(open(b"version https://git-lfs.github.com/spec/v1\n"), Err(Error::LfsPointer)));
    assert!(message(open(b"\x1b[2J<html>")).contains(r#"not a GGUF file: it starts with "\x1b[2J<html>""#));
    assert!(matches!(versioned(1), Err(Error::Version(1))));
    assert!(matches!(versioned(4), Err(Error::Version(4))));
    assert!(matches!(versioned(3u32.swap_bytes()), Err(Error::BigEndian)));

    let folder = tempfile::tempdir().unwrap();
    assert!(message(Gguf::open(&folder)).contains("it is a folder"));
    let absent = folder.path().join("absent.gguf");
    assert!(matches!(Gguf::open(&absent), Err(Error::Io { path, .. }) if path == absent));
}

#[test]
fn a_key_may_have_hyphens_and_capitals() {
    let header =
        Header::parse(&Draft::with_keys(&json!({"gpt-oss.block_count": 24, "general.URL": "x"})).bytes(3)).unwrap();
    assert_eq!(header.metadata().require::<u32>("gpt-oss.block_count").unwrap(), 24);
}

/// The numbers of the types, and their widths, are the specification's.
#[test]
fn every_type_of_value_is_read_alone_and_in_arrays() {
    let seven = |width: usize| 7u64.to_le_bytes()[..width].to_vec();
    let whole =
        [(0, 1), (1, 1), (2, 2), (3, 2), (4, 4), (5, 4), (10, 8), (11, 8)].map(|(kind, width)| (kind, seven(width)));
    for (kind, bytes) in whole.into_iter().chain([(6, 7f32.to_le_bytes().into()), (12, 7f64.to_le_bytes().into())]) {
        let list = [array(kind, 2), bytes.repeat(2)].concat();
        let draft = Draft::default().raw_key("one", kind, &bytes).raw_key("list", 9, &list);
        let draft =
            draft.raw_key("tokenizer.list", 9, &list).raw_key("tokenizer.lists", 9, &[array(9, 1), list].concat());
        let header = Header::parse(&draft.bytes(3)).unwrap();
        let keys = header.metadata();
        assert_eq!(keys.require::<f32>("one").unwrap(), 7.0, "type {kind}");
        assert_eq!(["list", "tokenizer.list"].map(|key| keys.require::<Vec<f32>>(key).unwrap()), [[7.0; 2]; 2]);
        assert_eq!(keys.require::<Vec<Vec<f32>>>("tokenizer.lists").unwrap(), [[7.0; 2]]);
        let entries = keys.entries();
        assert_eq!(entries[2], ("tokenizer.list", entries[0].1));
        assert!(keys.settings().eq(entries.into_iter().take(2)));
        assert!(keys.get::<f32>("tokenizer.list").is_err() && keys.get::<Vec<&str>>("tokenizer.list").is_err());
    }
}

#[test]
fn the_specification_allows_a_tensor_with_no_dimensions_or_no_name_and_any_multiple_of_8_as_alignment() {
    let draft = Draft::with_keys(&json!({"general.alignment": 24})).tensor("a", &[], F32, 0).tensor("", &[2], F32, 24);
    let (bytes, header) = (draft.bytes(3), Header::parse(&draft.bytes(3)).unwrap());
    let start = bytes.len().next_multiple_of(24) as u64;
    let found = header.tensors().iter().map(|tensor| (tensor.dims.clone(), tensor.offset, tensor.bytes));
    assert_eq!(Vec::from_iter(found), [(vec![1], start, 4), (vec![2], start + 24, 8)]);
}

/// From `GGML_QUANT_SIZES` in the `gguf` Python package: each type's number, and the bytes of 256 weights.
/// Q8_1 is left out: files do not use it, and the package has its old layout.
#[test]
fn every_tensor_type_has_the_size_that_ggml_gives_it() {
    let sizes = "0:1024 1:512 2:144 3:160 6:176 7:192 8:272 10:84 11:110 12:144 13:176 14:210 15:292 16:66 17:74 18:98 19:50 20:144 21:110 22:82 23:136 24:256 25:512 26:1024 27:2048 28:2048 29:56 30:512 34:54 35:66 39:136 40:144 41:36";
    let bytes =
        |kind| Header::parse(&Draft::default().tensor("a", &[256], kind, 0).bytes(3)).unwrap().tensors()[0].bytes;
    for (kind, size) in sizes.split_whitespace().filter_map(|pair| pair.split_once(':')) {
        assert_eq!(bytes(kind.parse().unwrap()).to_string(), size, "type {kind}");
    }
    // These were withdrawn.
    assert_eq!([5, 31, 32, 33, 36, 37, 38].map(bytes), [0; 7]);
}

#[test]
fn damaged_headers_are_refused() {
    let empty = Draft::default;
    let cases = [
        (empty().tensor("\x1b", &[8], F32, 0).tensor("\x1b", &[8], F32, 32), "two tensors are named"),
        (empty().tensor("a", &[16], F32, 0).tensor("b", &[8], F32, 32), "overlap"),
        (empty().tensor("a", &[8], F32, 4), "not aligned"),
        (empty().tensor("a", &[128, 2], Format::Q4_K.tensor_type().0, 0), "not whole Q4_K blocks"),
        (empty().tensor("a", &[1 << 31, 1 << 31], F32, 0), "impossibly large"),
        (empty().tensor("a", &[8], F32, u64::MAX - 31), "impossibly large"),
        (empty().tensor("a", &[1 << 40, 1 << 40], F32, 0), "impossibly large"),
        (empty().tensor(&"a".repeat(65), &[8], F32, 0), "name has 65 bytes"),
        (empty().tensor("a", &[1; 5], F32, 0), "5 dimensions"),
        (empty().raw_key("", 7, &[1]), "a key is empty"),
        (empty().raw_key(&"k".repeat(65536), 7, &[1]), "a key has 65536 bytes"),
        (empty().raw_key("tokenizer.a", 9, &[array(7, 2), vec![1, 2]].concat()), "neither 0 nor 1"),
        (Draft::with_keys(&json!({"general.alignment": 12})), "alignment"),
        (Draft::with_keys(&json!({"general.alignment": 0})), "alignment"),
        (empty().raw_key("\x1b", 7, &[1]).raw_key("\x1b", 7, &[0]), "two keys are named"),
        (empty().raw_key("type", 99, &string("")), "damaged"),
        (empty().raw_key("long", 8, &u64::MAX.to_le_bytes()), "damaged"),
        (empty().raw_key("many", 9, &array(0, 1 << 40)), "damaged"),
        (empty().raw_key("deep", 9, &array(9, 1).repeat(100_000)), "nesting"),
    ];
    for (draft, cause) in cases {
        let result = Header::parse(&draft.bytes(3));
        assert!(matches!(result, Err(Error::Malformed(_))), "{cause}: {result:?}");
        let message = message(result);
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn no_changed_byte_panics_or_puts_a_tensor_outside_the_file() {
    let (bytes, header_len) = whole_file(&[Format::Q4_K, Format::Q5_0], 3, 32);
    for (at, byte) in (0..header_len).flat_map(|at| [0, 1, 0x20, 0x80, 0xff].map(|byte| (at, byte))) {
        let mut bytes = bytes.clone();
        bytes[at] = byte;
        if let Ok(gguf) = open(&bytes) {
            assert!(gguf.header().tensors().iter().all(|tensor| tensor.offset + tensor.bytes <= bytes.len() as u64));
        }
    }
}

#[test]
fn a_type_that_we_do_not_decode_keeps_its_name() {
    let header =
        Header::parse(&Draft::default().tensor("a", &[256], 35, 0).tensor("b", &[3], 999, 96).bytes(3)).unwrap();
    let kinds = header.tensors().iter().map(|tensor| (tensor.kind.to_string(), tensor.kind.format()));
    assert_eq!(Vec::from_iter(kinds), [("TQ2_0".to_owned(), None), ("type 999".to_owned(), None)]);
}

#[test]
fn keys_are_read_only_as_what_they_are() {
    let keys = metadata(&json!({"minus": -2, "words": ["a"]}));
    assert_eq!(keys.get::<u32>("absent").unwrap(), None);
    assert!(matches!(keys.require::<u32>("absent"), Err(Error::MissingKey(key)) if key == "absent"));
    assert!(matches!(keys.get::<u32>("minus"), Err(Error::KeyType { key, .. }) if key == "minus"));
    assert!(matches!(keys.get::<Vec<u32>>("words"), Err(Error::KeyType { .. })));
    assert_eq!(keys.require::<f32>("minus").unwrap(), -2.0);
}

#[test]
fn a_string_need_not_be_utf8() {
    let raw = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let tokens = [array(8, 3), string("a"), raw(b"b\xe6\x96"), string("\u{fffd}")].concat();
    let draft = Draft::with_keys(&json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": []}))
        .raw_key("note", 8, &raw(b"\xe6\x96\x87\xe6"))
        .raw_key("tags", 9, &[array(8, 3), string("a"), raw(b"caf\xe9"), string("z")].concat())
        .raw_key("tokenizer.ggml.tokens", 9, &tokens);
    let keys = Header::parse(&draft.bytes(3)).unwrap().metadata().clone();
    assert_eq!(keys.require::<&str>("note").unwrap(), "文\u{fffd}");
    assert_eq!(keys.require::<Vec<&str>>("tags").unwrap(), ["a", "caf\u{fffd}", "z"]);
    let tokenizer = onecopy_loader::Tokenizer::new(&keys).unwrap();
    assert_eq!([1, 2].map(|id| tokenizer.piece(id)), [b"b\xe6\x96", "\u{fffd}".as_bytes()]);
}

/// Runs a future that never has to wait.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("a slice never keeps its reader waiting"),
    }
}

#[test]
fn a_stream_holds_only_its_window_and_what_is_kept() {
    const MIB: usize = 1 << 20;
    // The header takes three reads, and the last of those ends within the first tensor.
    let mut draft = Draft::with_keys(&json!({"notes": "x".repeat(2 * MIB)}));
    for index in 0..4 {
        draft = draft.tensor(&index.to_string(), &[MIB as u64], F32, 4 * MIB as u64 * index);
    }
    let mut bytes = draft.bytes(3);
    let start = bytes.len().next_multiple_of(32);
    bytes.resize(start, 0);
    bytes.extend((1..=4).flat_map(|value| vec![value; 4 * MIB]));
    let tensor = |index: usize| (start + 4 * MIB * index) as u64..(start + 4 * MIB * (index + 1)) as u64;

    let (mut stream, file) = at_once(GgufStream::open(&bytes[..])).unwrap();
    let readable = || {
        let is_held = |index: &u8| {
            let mut found = vec![0; 4 * MIB];
            let outcome = file.read(file.header().tensor(&index.to_string()).unwrap(), 0, &mut found);
            outcome.inspect(|()| assert!(found == vec![index + 1; 4 * MIB])).is_ok()
        };
        Vec::from_iter((0..4).filter(is_held))
    };
    assert!(stream.keep(tensor(0)));
    at_once(stream.advance(tensor(1))).unwrap();
    assert_eq!(readable(), [0, 1]);
    at_once(stream.advance(tensor(3))).unwrap();
    assert_eq!(readable(), [0, 3]);
    at_once(stream.finish()).unwrap();
    assert_eq!(readable(), [0]);
}
