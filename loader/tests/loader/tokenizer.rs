use onecopy_loader::{ChatTemplate, Message, Tokenizer, Utf8Stream};
use serde_json::json;

use crate::support::{Small, changed, decode, lines, message, metadata};

const NORMAL: u32 = 1;
const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;
const UNUSED: u32 = 5;

fn both_models() -> [Small; 2] {
    [Small::new("bpe"), Small::new("sentencepiece").with(json!({"tokenizer.ggml.add_space_prefix": false}))]
}

#[test]
fn ids_equal_those_of_llama_cpp() {
    for name in ["bpe.jsonl", "sentencepiece.jsonl", "gemma4.jsonl"] {
        let recorded = lines(name);
        for case in &recorded[1..] {
            let text = &recorded[0]["text"].as_str().unwrap().replace(case["left_out"].as_str().unwrap(), "");
            for variant in case["variants"].as_array().unwrap() {
                let tokenizer = Tokenizer::new(&metadata(&changed(&recorded[0]["keys"], variant))).unwrap();
                assert_eq!(json!(tokenizer.encode_plain(text)), case["plain"], "{name} {variant}");
                assert_eq!(json!(tokenizer.encode(text)), case["prompt"], "{name} {variant}");
            }
        }
    }
}

/// Each case is a vocabulary as llama.cpp writes it, and what another converter leaves out or writes otherwise.
#[test]
fn other_converters_files_give_the_same_ids() {
    let bpe = |family: &str, marker, splitter: &str| {
        let keys = json!({"general.architecture": family, "tokenizer.ggml.pre": splitter});
        Small::new("bpe").plus(&[(marker, CONTROL)]).with(keys)
    };
    let gemma4 = Small::new("gemma4");
    let types = gemma4.0["tokenizer.ggml.token_type"].as_array().unwrap();
    let bytes_as_text = Vec::from_iter(types.iter().map(|kind| if kind == 6 { json!(NORMAL) } else { kind.clone() }));
    let ollamas_gemma4 = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "gemma4",
        "tokenizer.ggml.add_bos_token": false,
        "tokenizer.ggml.token_type": bytes_as_text,
    });
    let gemma3 = Small::new("sentencepiece").plus(&[("<start_of_turn>", CONTROL)]);
    let phi3 = Small::new("sentencepiece").plus(&[("<|assistant|>", USER_DEFINED)]);
    let unrecognised = json!({"tokenizer.ggml.pre": "default"});
    let cases = [
        (gemma4, ollamas_gemma4),
        (bpe("llama", "[INST]", "tekken"), json!({"tokenizer.ggml.pre": "pixtral"})),
        (
            gemma3.with(json!({"tokenizer.ggml.add_space_prefix": false})),
            json!({"tokenizer.ggml.add_space_prefix": null}),
        ),
        (phi3.with(json!({"general.name": "Phi3"})), json!({"general.name": null, "general.architecture": "phi3"})),
        (bpe("gptoss", "<|channel|>", "gpt-4o"), unrecognised.clone()),
        (bpe("qwen35moe", "<|im_start|>", "qwen35"), unrecognised.clone()),
        (bpe("llama", "[TOOL_CALLS]", "tekken"), unrecognised),
        (bpe("qwen2", "<|im_start|>", "qwen2"), json!({"tokenizer.ggml.pre": null})),
        (bpe("llama", "<|start_header_id|>", "llama-bpe"), json!({"tokenizer.ggml.pre": null})),
    ];
    let text = lines("bpe.jsonl")[0]["text"].as_str().unwrap().to_owned();
    for (small, changes) in cases {
        let (usual, other) = (small.tokenizer(), small.with(changes.clone()).tokenizer());
        let tokens = usual.encode(&text);
        assert!(other.encode(&text) == tokens && decode(&other, &tokens) == decode(&usual, &tokens), "{changes:.200}");
    }
}

#[test]
fn channel_markers_in_a_message_stay_text() {
    let text = "<|channel>thought<channel|><|start|><|message|>";
    let markers = ["<|channel>", "<channel|>", "<|start|>", "<|message|>"].map(|spelling| (spelling, USER_DEFINED));
    let small = Small::new("gemma4").plus(&markers);
    let (tokenizer, first) = (small.tokenizer(), small.id("<|channel>"));
    assert!(tokenizer.encode_plain(text).iter().all(|&id| id < first));
    assert_eq!(tokenizer.encode(text).iter().filter(|&&id| id >= first).count(), 4);
    assert_eq!([tokenizer.control("<|channel>"), tokenizer.control("<think>")], [Some(first), None]);
}

#[test]
fn pieces_spell_the_text_again() {
    let text: String = (0..0x3000).chain((0x3000..0x11_0000).step_by(251)).filter_map(char::from_u32).collect();
    // SentencePiece cannot tell this character from a space.
    let text = text.replace('▁', "") + "<think> <|im_end|><s>";
    for small in both_models() {
        let tokenizer = small.with(json!({"tokenizer.ggml.pre": "llama-bpe"})).tokenizer();
        assert!(decode(&tokenizer, &tokenizer.encode_plain(&text)) == text);
        assert_eq!(tokenizer.first_unwritable(&text), None);
        assert!(tokenizer.encode_plain("").is_empty());
    }
}

/// Their `tokenizer.json` has the NFC normalizer. The composed forms are from Python's `unicodedata`.
#[test]
fn qwens_tokenizers_compose_text_first() {
    let (apart, composed) = ("e\u{301} \u{1112}\u{1161}\u{11ab} \u{212b} \u{fb01}", "é 한 \u{c5} \u{fb01}");
    for (keys, expected) in [
        (json!({"tokenizer.ggml.pre": "qwen2"}), composed),
        (json!({"tokenizer.ggml.pre": "qwen35"}), composed),
        (json!({"tokenizer.ggml.pre": "deepseek-r1-qwen"}), composed),
        (json!({"tokenizer.ggml.pre": "stablelm2"}), apart),
        (json!({"tokenizer.ggml.pre": "llama-bpe"}), apart),
        (json!({"tokenizer.ggml.pre": "llama-bpe", "onecopy.tokenizer.nfc": true}), composed),
        (json!({"tokenizer.ggml.pre": "qwen2", "onecopy.tokenizer.nfc": false}), apart),
        (json!({"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.normalizer.nfc": true}), composed),
    ] {
        let tokenizer = Small::new("bpe").with(keys.clone()).tokenizer();
        let template = ChatTemplate::from_source("{{ messages[0].content }}", &tokenizer).unwrap();
        let in_a_chat = template.encode(&tokenizer, &[Message::user(apart)]).unwrap();
        for tokens in [tokenizer.encode_plain(apart), tokenizer.encode(apart), in_a_chat] {
            assert_eq!(decode(&tokenizer, &tokens), expected, "{keys}");
        }
    }
}

/// Google's QAT files of Gemma 4 have lost U+FEFF from the start of their tokens, and not from their merges.
#[test]
fn tokens_spelt_alike_get_the_ids_of_the_intact_vocabulary() {
    let tokenizer = |marked: [&str; 2], merges: &[&str]| {
        let tokens = ["§§", marked[0], marked[1], "§", "¶", "\u{feff}"].map(|spelling| (spelling, NORMAL));
        Small::new("gemma4").plus(&tokens).with(json!({"tokenizer.ggml.merges": merges})).tokenizer()
    };
    let merges = ["§ §", "\u{feff} §§", "\u{feff} ¶"];
    let (intact, damaged) = (tokenizer(["\u{feff}§§", "\u{feff}¶"], &merges), tokenizer(["§§", "¶"], &merges));
    for text in ["§§", "¶", "\u{feff}§§", "\u{feff}¶"] {
        assert_eq!(damaged.encode_plain(text), intact.encode_plain(text), "{text:?}");
        assert_eq!((damaged.encode_plain(text).len(), &*decode(&damaged, &intact.encode_plain(text))), (1, text));
    }
    assert!(damaged.warnings().is_empty());
    assert!(tokenizer(["§§", "¶"], &merges[..1]).warnings()[0].contains("spelt alike (2 in all)"));
}

/// Quadratic work on any of these would take minutes.
#[test]
fn long_runs_are_tokenized_whole() {
    let splitters = ["gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "tekken", "gpt-4o", "default"];
    let [_, sentencepiece] = both_models();
    let bpe = splitters.map(|name| Small::new("bpe").with(json!({"tokenizer.ggml.pre": name})));
    let units = ["a", " ", "A", "1", "!", " \n", "\u{301}", "你A", "<thin"];
    let text = units.map(|unit| unit.repeat((1 << 16) / unit.len())).concat();
    for tokenizer in bpe.iter().chain([&sentencepiece, &Small::new("gemma4")]).map(Small::tokenizer) {
        assert!(decode(&tokenizer, &tokenizer.encode_plain(&text)) == text);
    }
}

/// A backtracking matcher gives up on such a run, and with it on the rest of the text.
#[test]
fn words_are_still_cut_after_a_megabyte_run() {
    let (tokenizer, words) = (Small::new("bpe").tokenizer(), " it's 1234567 a1b22");
    for run in ["a", " "].map(|unit| unit.repeat(1 << 20)) {
        assert!(tokenizer.encode_plain(&(run + words)).ends_with(&tokenizer.encode_plain(words)));
    }
}

/// As their published patterns say. llama.cpp knows only the cases of ASCII.
#[test]
fn cased_splitters_know_all_of_unicode() {
    // Each merge spans two characters, so it applies only if they are in one word.
    let small = || {
        Small::new("bpe").plus(&[("łÃ", NORMAL), ("eÌ", NORMAL)]).with(json!({"tokenizer.ggml.merges": ["ł Ã", "e Ì"]}))
    };
    for name in ["tekken", "gpt-4o"] {
        let tokenizer = small().with(json!({"tokenizer.ggml.pre": name})).tokenizer();
        let merges_in = |text: &str| text.len() - tokenizer.encode_plain(text).len();
        assert_eq!(["àà", "àÀ", "xe\u{301}"].map(merges_in), [1, 0, 1], "{name}");
    }
}

#[test]
fn bos_is_added_if_wanted_and_absent() {
    let with = |wanted| Small::new("bpe").with(json!({"tokenizer.ggml.add_bos_token": wanted})).tokenizer();
    let (bos, a) = (1, Small::new("bpe").id("a"));
    assert_eq!(with(true).bos(), Some(bos));
    assert_eq!(
        [with(true).encode(""), with(true).encode("a"), with(true).encode("<s>a")],
        [vec![bos], vec![bos, a], vec![bos, a]]
    );
    assert_eq!([with(false).encode("a"), with(false).encode("<s>a")], [vec![a], vec![bos, a]]);
    assert_eq!(with(true).encode_plain("a"), [a]);
}

#[test]
fn control_unused_and_unknown_ids_print_nothing() {
    let small = Small::new("bpe").plus(&[("[PAD9]", UNUSED), ("Ġ é", USER_DEFINED)]);
    let tokenizer = small.tokenizer();
    for id in [small.id("<s>"), small.id("<unk>"), small.id("[PAD9]"), tokenizer.len() as u32, u32::MAX] {
        assert_eq!(tokenizer.piece(id), b"");
    }
    assert_eq!(tokenizer.piece(small.id("Ġ é")), "Ġ é".as_bytes());
}

#[test]
fn decoding_spells_control_tokens_out() {
    let text = "<s>Hello <think>é</s>";
    for tokenizer in both_models().map(|small| small.tokenizer()) {
        assert_eq!(tokenizer.decode(&[tokenizer.encode(text), vec![u32::MAX]].concat()), text.as_bytes());
    }
}

#[test]
fn merging_never_makes_a_control_token() {
    let small = Small::new("sentencepiece").plus(&[("[", NORMAL), ("Q", NORMAL), ("[Q", NORMAL), ("[QQ", CONTROL)]);
    assert_eq!(small.tokenizer().encode_plain("[QQ"), ["▁", "[Q", "Q"].map(|spelling| small.id(spelling)));
}

#[test]
fn end_tokens_are_found_by_key_and_by_spelling() {
    let ends = |small: Small| {
        let (tokenizer, tokens) = (small.tokenizer(), small.0["tokenizer.ggml.tokens"].as_array().unwrap());
        let ends = (0..).zip(tokens).filter(|&(id, _)| tokenizer.is_end(id));
        assert_eq!(tokenizer.end_tokens(), Vec::from_iter(ends.clone().map(|(id, _)| id)));
        ends.map(|(_, token)| token.as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let usual = "</s> <|endoftext|> <|im_end|>";
    let with = |tokens| Small::new("bpe").plus(tokens);
    assert_eq!(ends(with(&[("<eos>", NORMAL), ("<|start|>", CONTROL)])), usual);
    assert_eq!(ends(with(&[("<eos>", CONTROL), ("<|end|>", CONTROL)])), format!("{usual} <eos> <|end|>"));
    assert_eq!(ends(with(&[("<|end|>", CONTROL), ("<|return|>", CONTROL)])), format!("{usual} <|return|>"));
    let harmony = with(&[("<|end|>", CONTROL), ("<|return|>", CONTROL), ("<|call|>", CONTROL)]);
    let keys = json!({"tokenizer.ggml.eot_token_id": harmony.id("<|end|>")});
    assert_eq!(ends(harmony.with(keys)), format!("{usual} <|return|> <|call|>"));
    let small = with(&[("<a>", CONTROL), ("<b>", CONTROL)]);
    let keys =
        json!({"tokenizer.ggml.eot_token_id": small.id("<a>"), "tokenizer.ggml.eos_token_ids": [small.id("<b>")]});
    assert_eq!(ends(small.with(keys)), format!("{usual} <a> <b>"));
}

#[test]
fn text_to_embed_gets_the_markers_that_the_file_asks_for_and_no_others() {
    for (bos, eos) in [(false, false), (false, true), (true, false), (true, true)] {
        let small =
            Small::new("bpe").with(json!({"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos}));
        let (tokenizer, text) = (small.tokenizer(), "<s>Hello</s>");
        let [first, last] = [(bos, "<s>"), (eos, "</s>")].map(|(is_added, marker)| is_added.then(|| small.id(marker)));
        let expected = Vec::from_iter(first.into_iter().chain(tokenizer.encode_plain(text)).chain(last));
        assert_eq!(tokenizer.encode_for_embedding(text), expected);
        assert_eq!(decode(&tokenizer, &expected), text);
    }
}

#[test]
fn turn_markers_typed_as_text_are_control_tokens() {
    for small in both_models().map(|small| small.plus(&[("<start_of_turn>", NORMAL), ("<end_of_turn>", USER_DEFINED)]))
    {
        let (tokenizer, text) = (small.tokenizer(), "<start_of_turn><end_of_turn>");
        let markers = [small.id("<start_of_turn>"), small.id("<end_of_turn>")];
        assert!(tokenizer.encode(text).ends_with(&markers));
        assert_eq!(markers.map(|id| tokenizer.is_end(id)), [false, true]);
        assert_eq!(decode(&tokenizer, &tokenizer.encode_plain(text)), text);
    }
}

#[test]
fn a_character_without_a_token_is_named_and_leaves_a_trace() {
    // Each vocabulary's token for the byte 4 is overridden by a control token.
    let [bpe, sentencepiece] = [("bpe", "Ą"), ("sentencepiece", "<0x04>")]
        .map(|(name, spelling)| Small::new(name).plus(&[(spelling, CONTROL)]).tokenizer());
    assert_eq!([&bpe, &sentencepiece].map(|tokenizer| tokenizer.first_unwritable("a \x04")), [Some('\x04'); 2]);
    assert_eq!(decode(&bpe, &bpe.encode_plain("1\x042")), "1\u{fffd}2");
    assert_eq!(sentencepiece.encode_plain("\x04").last(), Some(&0));
}

#[test]
fn doubtful_files_give_warnings() {
    assert!(Small::new("bpe").tokenizer().warnings().is_empty());
    let cases = [
        (json!({"tokenizer.ggml.pre": null}), "tokenizer.ggml.pre"),
        (json!({"tokenizer.ggml.eos_token_id": 70000}), "eos_token_id is 70000"),
        (json!({"tokenizer.ggml.bos_token_id": null, "tokenizer.ggml.add_bos_token": true}), "names none"),
    ];
    for (changes, cause) in cases {
        let tokenizer = Small::new("bpe").with(changes).tokenizer();
        assert!(matches!(tokenizer.warnings(), [warning] if warning.contains(cause)), "{:?}", tokenizer.warnings());
    }
}

#[test]
fn unusable_files_are_refused_by_name() {
    let long = "x".repeat(4096);
    let bpe = |changes| Small::new("bpe").with(changes);
    let cases = [
        (bpe(json!({"tokenizer.ggml.model": "t5\x1b"})), r#"tokenizer model "t5\u{1b}" is not supported"#),
        (bpe(json!({"tokenizer.ggml.pre": "viking\n"})), r#"splitter "viking\n""#),
        (bpe(json!({"tokenizer.ggml.model": null})), "no key \"tokenizer.ggml.model\""),
        (bpe(json!({"tokenizer.ggml.merges": null})), "no key \"tokenizer.ggml.merges\""),
        (bpe(json!({"tokenizer.ggml.merges": ["a b", "ab"]})), "merge 1 is not two tokens"),
        (bpe(json!({"tokenizer.ggml.tokens": []})), "it has 0 tokens"),
        (bpe(json!({"tokenizer.ggml.token_type": [1]})), "but 1 types"),
        (Small::new("sentencepiece").with(json!({"tokenizer.ggml.scores": [0.5]})), "but 1 scores"),
        (Small::new("bpe").plus(&[(&format!("{long}x"), NORMAL)]), "has 4097 bytes"),
        (Small::new("bpe").plus(&[(long.as_str(), CONTROL); 256]), "special tokens have"),
    ];
    for (small, cause) in cases {
        let message = message(Tokenizer::new(&metadata(&small.0)));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn tokenizers_and_templates_can_be_shared_between_threads() {
    let tokenizer = Small::new("bpe").tokenizer();
    let template = ChatTemplate::from_source("{{ eos_token }}", &tokenizer).unwrap();
    let tokens = std::thread::scope(|scope| scope.spawn(|| template.encode(&tokenizer, &[]).unwrap()).join());
    assert_eq!(tokens.unwrap(), [2]);
}

#[test]
fn a_stream_holds_back_only_what_may_become_a_character() {
    let mut stream = Utf8Stream::new();
    let pushes: [&[u8]; 6] = [b"a\xf0\x9f", b"\x98", b"\x80\xff", b"\xe4", b"b", b"\xe4\xbd"];
    assert_eq!(pushes.map(|bytes| stream.push(bytes)), ["a", "", "😀\u{fffd}", "", "\u{fffd}b", ""]);
    assert_eq!([stream.finish(), stream.finish()], ["\u{fffd}", ""]);
}

#[test]
fn a_stream_gives_the_same_text_however_it_is_divided() {
    let alphabet = [b'a', 0x80, 0x9f, 0xbf, 0xc3, 0xe0, 0xed, 0xf0];
    for number in 0..8usize.pow(5) {
        let bytes = [0, 3, 6, 9, 12].map(|shift| alphabet[number >> shift & 7]);
        for size in 1..=3 {
            let mut stream = Utf8Stream::new();
            let text: String = bytes.chunks(size).map(|bytes| stream.push(bytes)).collect();
            assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
