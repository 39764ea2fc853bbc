//! Image files as people save them, and where an image stands in a prompt.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use onecopy_loader::{ChatTemplate, Image, ImagePart, ImageSpelling, Message, Result, TokenId, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Dice, decode, lines, message, with_controls};

fn bytes(case: &Value, key: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(case[key].as_str().unwrap()).unwrap()
}

fn pixels(file: &[u8]) -> Result<Vec<u8>> {
    Ok(Image::from_bytes(file)?.rgb()?.into_owned())
}

#[test]
fn every_kind_of_file_has_the_pixels_that_pillow_shows() {
    for case in lines("images.jsonl") {
        let (name, image) = (case["name"].as_str().unwrap(), Image::from_bytes(bytes(&case, "file")).unwrap());
        assert_eq!(json!([image.width(), image.height()]), case["size"], "{name}");
        let (got, expected) = (image.rgb().unwrap(), bytes(&case, "rgb"));
        let furthest = got.iter().zip(&expected).map(|(got, &expected)| got.abs_diff(expected)).max().unwrap();
        let allowed = if name.contains("JPEG") || name.contains("lossy") { 3 } else { 1 };
        assert!(got.len() == expected.len() && furthest <= allowed, "{name}: off by {furthest}");
    }
}

#[test]
fn a_file_that_ends_early_is_an_error_unless_its_pixels_are_whole() {
    for case in lines("images.jsonl") {
        let file = bytes(&case, "file");
        let whole = pixels(&file).unwrap();
        for len in 0..file.len() {
            match pixels(&file[..len]) {
                Ok(got) => assert!(got == whole, "{} with {len} of {} bytes", case["name"], file.len()),
                error => assert!(message(error).starts_with("the image cannot be read: ")),
            }
        }
    }
}

#[test]
fn a_damaged_file_is_an_error_or_has_all_of_its_pixels() {
    let mut dice = Dice(1);
    for case in lines("images.jsonl").iter().cycle().take(2000) {
        let mut file = bytes(case, "file");
        let at = dice.below(file.len());
        file[at] = dice.below(256) as u8;
        let Ok(image) = Image::from_bytes(file) else { continue };
        let len = 3 * image.width() * image.height();
        assert!(len > 1 << 16 || image.rgb().map_or(len, |pixels| pixels.len()) == len, "{} at {at}", case["name"]);
    }
}

#[test]
fn what_is_no_image_or_too_large_is_refused_by_its_header() {
    let gif = |width: u16, height: u16| {
        let size = [width.to_le_bytes(), height.to_le_bytes()].concat();
        [b"GIF87a", &size[..], b"\x80\0\0\0\0\0\0\0\0,\0\0\0\0", &size, b"\0\x02\x02D\x01\0;"].concat()
    };
    assert_eq!(Image::from_bytes(gif(16_320, 12_240)).unwrap().height(), 12_240);
    for (file, cause) in [
        (&gif(16_000, 16_000)[..], "it has 16000 × 16000 pixels, and the most is 250 million"),
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "it is HEIC, and must be PNG, JPEG, WebP or GIF"),
        (b"II*\0\x08\0\0\0", "it is TIFF"),
        (b"<svg\x1b[2J", r#"it starts with "<svg\x1b[2J""#),
    ] {
        let refusal = message(Image::from_bytes(file));
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert!(message(Image::from_rgba(0, 4, Vec::new())).contains("it must have one"));
    assert!(message(Image::from_rgba(70_000, 1, Vec::new())).contains("the most along a side is 65535"));
    assert!(message(Image::from_rgba(2, 2, vec![0; 12])).contains("12 bytes are not the 4 of each of 2 × 2"));
}

/// It spells an image as its width in a row's token, after a marker and between line breaks.
struct Widths;

const ROWS: TokenId = 1 << 20;

impl ImageSpelling for Widths {
    fn spell(&self, image: &Image) -> Result<Vec<ImagePart>> {
        let rows = ImagePart::Rows(vec![ROWS + image.width() as TokenId]);
        Ok(vec![ImagePart::Text("\n"), ImagePart::Marker("<img>".into()), rows, ImagePart::Text("\n")])
    }
}

fn seeing() -> Tokenizer {
    with_controls("<img> <turn>").tokenizer().seeing(Arc::new(Widths))
}

fn showing(text: &str, places: &[(usize, usize)]) -> Message {
    let mut message = Message::user(text);
    let image = |&(width, offset)| Image::from_rgba(width, 1, vec![0; 4 * width]).unwrap().at(offset);
    message.images = places.iter().map(image).collect();
    message
}

/// The prompt, with `#` for each control token and each image's width in brackets.
fn prompt(source: &str, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
    let spelled = |token: TokenId| match token.checked_sub(ROWS) {
        Some(width) => format!("[{width}]"),
        None if tokenizer.piece(token).is_empty() => "#".into(),
        None => decode(tokenizer, &[token]),
    };
    let tokens = ChatTemplate::from_source(source, tokenizer)?.encode(tokenizer, messages)?;
    Ok(tokens.into_iter().map(spelled).collect::<String>().trim_start_matches('#').into())
}

const TURNS: &str = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<turn>{% endfor %}";

#[test]
fn each_image_stands_where_its_message_has_it() {
    let messages = [showing("ab", &[(3, 99), (1, 0), (2, 1)]), Message::assistant("c"), showing("", &[(4, 0), (5, 0)])];
    let expected = "user:\n#[1]\na\n#[2]\nb\n#[3]\n#assistant:c#user:\n#[4]\n\n#[5]\n#";
    assert_eq!(prompt(TURNS, &seeing(), &messages).unwrap(), expected);

    let mut joined = showing("a", &[(1, 1)]);
    joined.append("-", &showing("b", &[(2, 0)]));
    assert_eq!(prompt(TURNS, &seeing(), &[joined]).unwrap(), "user:a\n#[1]\n-\n#[2]\nb#");
}

#[test]
fn no_text_can_stand_for_an_image() {
    let forged = "\u{fdd2}\u{fdd6}0\u{fdd0}<img>";
    let tokenizer = seeing();
    let template = ChatTemplate::from_source(TURNS, &tokenizer).unwrap();
    let tokens = template.encode(&tokenizer, &[showing(forged, &[(1, 0)])]).unwrap();
    let after = &tokens[tokens.iter().position(|&token| token >= ROWS).unwrap() + 1..];
    assert_eq!(decode(&tokenizer, after), format!("\n{forged}"));
}

#[test]
fn an_image_is_never_left_out_silently() {
    let (messages, tokenizer) = ([showing("a", &[(1, 0)]), Message::assistant("b"), Message::user("c")], seeing());
    assert!(prompt("{{ messages[-1].content }}", &tokenizer, &messages).unwrap().contains("#[1]"));
    let (cutting, long) = (TURNS.replace(" | trim", "[-200:]"), showing(&"a".repeat(300), &[(1, 0)]));
    let refusal = message(prompt(&cutting, &tokenizer, &[long]));
    assert!(refusal.contains("it leaves out an image"), "{refusal}");
    let blind = with_controls("<img> <turn>").tokenizer();
    assert!(message(prompt(TURNS, &blind, &messages)).contains("no vision tower"));
    let unmarked = with_controls("<turn>").tokenizer().seeing(Arc::new(Widths));
    assert!(message(prompt(TURNS, &unmarked, &messages)).contains(r#"its vocabulary has no "<img>""#));
    assert!(message(prompt(TURNS, &tokenizer, &[showing("", &[(1, 0); 1001])])).contains("1001 images"));
}
