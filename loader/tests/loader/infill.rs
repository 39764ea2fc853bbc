//! Filling in the middle. The layouts are from each model's card or its maker's tokenizer.

use onecopy_loader::infill::{Gap, Infill};
use serde_json::json;

use crate::support::{Small, metadata};

const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;

fn with_marks(name: &str, marks: &str, kind: u32) -> Small {
    let small = Small::new(name).with(json!({"tokenizer.ggml.add_bos_token": false}));
    small.plus(&Vec::from_iter(marks.split(' ').map(|mark| (mark, kind))))
}

/// The prompt's text, with each token after those of the plain vocabulary as `§` and its place among them.
fn prompt(name: &str, small: &Small, gap: &Gap) -> String {
    let (tokenizer, first) = (small.tokenizer(), Small::new(name).tokenizer().len() as u32);
    let tokens = Infill::new(&metadata(&small.0), &tokenizer).unwrap().encode(gap);
    let spell = |id: u32| id.checked_sub(first).map_or(tokenizer.decode(&[id]), |at| format!("§{at}").into_bytes());
    String::from_utf8(tokens.into_iter().flat_map(spell).collect()).unwrap()
}

fn gap(prefix: &str, suffix: &str) -> Gap {
    Gap { prefix: prefix.into(), suffix: suffix.into(), files: Vec::new() }
}

#[test]
fn each_family_has_its_layout_and_a_mark_in_the_text_stays_text() {
    for (name, marks, layout) in [
        ("bpe", "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "§0P§1S§2"),
        ("bpe", "<fim_prefix> <fim_suffix> <fim_middle>", "§0P§1S§2"),
        ("bpe", "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", "§0P§1S§2"),
        ("sentencepiece", "▁<PRE> ▁<SUF> ▁<MID>", "§0 P§1S§2"),
        ("sentencepiece", "[PREFIX] [SUFFIX] [MIDDLE]", "§1S§0 P"),
    ] {
        for kind in [CONTROL, USER_DEFINED] {
            let small = with_marks(name, marks, kind);
            assert_eq!(prompt(name, &small, &gap("P", "S")), layout);
            let text = format!("a {} </s>", marks.split(' ').nth(1).unwrap().replace('▁', " "));
            let spelled = prompt(name, &small, &gap(&text, &text));
            assert_eq!(spelled, layout.replace(['P', 'S'], &text));
        }
    }
}

#[test]
fn keys_name_marks_of_any_spelling() {
    let small = with_marks("bpe", "<a> <b> <c>", CONTROL);
    assert!(Infill::new(&metadata(&small.0), &small.tokenizer()).is_none());
    for roles in [["fim_pre", "fim_suf", "fim_mid"], ["prefix", "suffix", "middle"]] {
        let key = |(role, mark)| (format!("tokenizer.ggml.{role}_token_id"), json!(small.id(mark)));
        let keyed = Small(small.0.clone()).with(roles.into_iter().zip(["<c>", "<a>", "<b>"]).map(key).collect());
        assert_eq!(prompt("bpe", &keyed, &gap("P", "S")), "§2P§0S§1");
    }
}

#[test]
fn other_files_come_first_and_a_new_file_ends_the_middle() {
    let marks = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>";
    let gap = Gap { files: vec![("a.py".into(), "A\n".into()), ("b.py".into(), "B\n".into())], ..gap("P", "S") };
    let qwen = with_marks("bpe", &format!("{marks} <|repo_name|> <|file_sep|>"), CONTROL);
    assert_eq!(prompt("bpe", &qwen, &gap), "§3project\n§4a.py\nA\n§4b.py\nB\n§4current\n§0P§1S§2");
    assert_eq!(prompt("bpe", &with_marks("bpe", marks, CONTROL), &gap), "§0A\n\n\nB\n\n\nP§1S§2");
    let gemma = with_marks("bpe", &format!("{marks} <|file_separator|>"), USER_DEFINED);
    let stops = Infill::new(&metadata(&gemma.0), &gemma.tokenizer()).unwrap().stops();
    assert_eq!(stops.join(" "), format!("{marks} <|file_separator|>"));
}
