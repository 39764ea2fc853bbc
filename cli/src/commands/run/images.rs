//! The images that `--image` names, and those whose paths are typed or dragged into a message.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use onecopy::{Image, LoaderError, Message};
use url::Url;

use crate::text::note;

/// The last cannot be read, but an iPhone's photo should get the error that says so.
const EXTENSIONS: [&str; 7] = ["png", "jpg", "jpeg", "jfif", "webp", "gif", "heic"];
/// This is llama.cpp's.
const MARKER: &str = "<__media__>";
const SCHEME: &str = "file://";
/// Linux allows no longer path.
const LONGEST_PATH: usize = 4096;

/// The images of `--image`. llama.cpp takes several in one, with commas between them.
pub fn named(paths: &[PathBuf]) -> Result<Vec<Image>> {
    let split = |path: &PathBuf| match path.to_str().filter(|_| !path.exists()) {
        Some(list) => list.split(',').map(PathBuf::from).collect(),
        None => vec![path.clone()],
    };
    paths.iter().flat_map(split).map(|path| open(&path)).collect()
}

/// Puts each of `images` in the place of a [`MARKER`] in the `message`, or else before it.
pub fn attach(images: Vec<Image>, mut message: Message) -> Message {
    let typed = std::mem::take(&mut message.images);
    for image in images {
        let marked =
            message.content.find(MARKER).inspect(|&at| message.content.replace_range(at..at + MARKER.len(), ""));
        message.images.push(image.at(marked.unwrap_or(0)));
    }
    message.images.extend(typed);
    message
}

fn open(path: &Path) -> Result<Image> {
    match Image::open(path) {
        Err(cause @ LoaderError::Image(_)) => Err(cause).with_context(|| format!("cannot use {path:?}")),
        opened => Ok(opened?),
    }
}

/// The message that `text` makes. Unless the model is blind, each path of an image leaves the text, and the image comes first.
pub fn typed(text: &str, why_blind: Option<&str>) -> Result<Message> {
    let (mut message, mut rest) = (Message::user(""), 0);
    for (range, path) in mentions(text, std::env::home_dir().as_deref(), Path::is_file) {
        let spelt = &text[range.clone()];
        match (path, why_blind) {
            (Some(path), None) => {
                message.images.push(open(&path)?);
                message.content += text[rest..range.start].trim_end_matches(' ');
                note(format_args!("Added the image {path:?}."));
                rest = range.end;
            }
            (Some(path), Some(why)) => {
                note(format_args!("warning: {path:?} is only text, since the model cannot look at images: {why}"))
            }
            (None, None) if Path::new(spelt).is_file() => {
                note(format_args!("warning: {spelt:?} is only text; to show the model that file, write ./{spelt}"))
            }
            (None, None) => note(format_args!("warning: there is no file {spelt:?}, so that is only text")),
            (None, Some(_)) => {}
        }
    }
    message.content += &text[rest..];
    if rest > 0 {
        message.content = message.content.trim().to_owned();
    }
    Ok(message)
}

/// Where `text` has the path of an image, with any quotes around it, and its file if there is one. A bare name is given
/// only if a file has it, and without that file.
fn mentions(text: &str, home: Option<&Path>, is_file: impl Fn(&Path) -> bool) -> Vec<(Range<usize>, Option<PathBuf>)> {
    let (mut found, mut from) = (Vec::new(), 0);
    for (dot, _) in text.match_indices('.') {
        let extension =
            text[dot + 1..].split(|letter: char| !letter.is_ascii_alphanumeric()).next().unwrap_or_default();
        let end = dot + 1 + extension.len();
        let goes_on = matches!(text.as_bytes()[end..], [b'.' | b'_' | b'-' | b'/' | b'\\', next, ..] if next.is_ascii_alphanumeric());
        if goes_on || !EXTENSIONS.iter().any(|known| known.eq_ignore_ascii_case(extension)) {
            continue;
        }
        // A path may have spaces that nothing escapes, so every start is tried, the earliest first.
        let starts =
            Vec::from_iter((from.max(end.saturating_sub(LONGEST_PATH))..dot).filter(|&at| starts_path(text, at)));
        let file = |start: usize| readings(&text[start..end], home).into_iter().find(|path| is_file(path));
        if let Some((start, path)) = starts.iter().find_map(|&start| Some((start, file(start)?))) {
            let is_around = |quote: char| text[from..start].ends_with(quote) && text[end..].starts_with(quote);
            let quotes = usize::from(['\'', '"', '`'].into_iter().any(is_around));
            found.push((start - quotes..end + quotes, Some(path)));
            from = end + quotes;
        } else if let Some(&start) = starts.last().filter(|&&start| !text[start..end].contains(' ')) {
            found.push((start..end, None));
        } else {
            let is_border = |letter: char| letter.is_whitespace() || "'\"`(".contains(letter);
            let word = text[from..end].rsplit(is_border).next().unwrap_or_default();
            found.extend(is_file(word.as_ref()).then_some((end - word.len()..end, None)));
        }
    }
    found
}

/// Whether a word starts `at` that begins as only a path does. A bare name may be meant as a word.
fn starts_path(text: &str, at: usize) -> bool {
    let Some((before, rest)) = text.split_at_checked(at) else { return false };
    let rooted = ["..", ".", "~"].into_iter().find_map(|start| rest.strip_prefix(start)).unwrap_or(rest);
    let has_drive = matches!(rest.as_bytes(), [letter, b':', b'/' | b'\\', ..] if letter.is_ascii_alphabetic());
    let is_within = |last: char| last.is_ascii_alphanumeric() || "/\\.~:_-".contains(last);
    (rooted.starts_with(['/', '\\']) || has_drive || rest.starts_with(SCHEME)) && !before.ends_with(is_within)
}

/// The path as it is spelt, and as it is without the escapes that terminals add for a shell, or that a URL has.
fn readings(spelt: &str, home: Option<&Path>) -> [PathBuf; 2] {
    if let Some(rest) = spelt.strip_prefix(SCHEME) {
        return [rest.into(), Url::parse(spelt).ok().and_then(|url| url.to_file_path().ok()).unwrap_or_default()];
    }
    let (quoted, mut plain) = (spelt.replace(r"'\''", "'"), String::new());
    let mut letters = quoted.chars();
    while let Some(letter) = letters.next() {
        plain.extend(if letter == '\\' { letters.next() } else { Some(letter) });
    }
    [spelt, &plain].map(Path::new).map(|path| match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// macOS's Terminal escapes what is dragged in, and GNOME's and Windows's put it in quotes.
    #[test]
    fn paths_are_found_as_terminals_write_them() {
        let files = [
            "/a.png",
            "./b.JPG",
            "/home/me/it's (1).jpeg",
            "/x.png/y.webp",
            r"C:\My pictures\c.gif",
            "/a.png.jfif",
            "c.png",
        ];
        for (text, expected) in [
            ("Is /usr/bin in /a.png, or ./b.JPG?", &[("/a.png", Some(0)), ("./b.JPG", Some(1))][..]),
            (r"/home/me/it\'s\ \(1\).jpeg Hi", &[(r"/home/me/it\'s\ \(1\).jpeg", Some(2))]),
            (r"Hi '/home/me/it'\''s (1).jpeg' ", &[(r"'/home/me/it'\''s (1).jpeg'", Some(2))]),
            ("é ~/it's (1).jpeg", &[("~/it's (1).jpeg", Some(2))]),
            ("看/x.png/y.webp", &[("/x.png/y.webp", Some(3))]),
            (r#""C:\My pictures\c.gif""#, &[(r#""C:\My pictures\c.gif""#, Some(4))]),
            ("/a.png.jfif /a.png.txt /a.png_2 /a.png-b", &[("/a.png.jfif", Some(5))]),
            ("See /a.png. Or file:///a.png", &[("/a.png", Some(0)), ("file:///a.png", Some(0))]),
            #[cfg(unix)]
            ("file:///home/me/it's%20(1).jpeg", &[("file:///home/me/it's%20(1).jpeg", Some(2))]),
            ("Is (c.png) d.png?", &[("c.png", None)]),
            ("./absent.png", &[("./absent.png", None)]),
            ("b.JPG http://x/a.png sub/a.png /a.pngs", &[]),
        ] {
            let is_file = |path: &Path| files.iter().any(|file| path == Path::new(file));
            let found = mentions(text, Some("/home/me".as_ref()), is_file).into_iter();
            let found = Vec::from_iter(found.map(|(range, path)| (&text[range], path)));
            let expected = expected.iter().map(|&(part, file)| (part, file.map(|index: usize| files[index].into())));
            assert_eq!(found, Vec::from_iter(expected), "{text}");
        }
    }
}
