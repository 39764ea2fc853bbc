//! Rewrites a command line that has [llama.cpp's spellings](super::spellings) as one of ours.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;

use anyhow::Result;
use clap::{ArgAction, Command};

use super::spellings::{self, Meaning, own_flag};
use super::{ranges, wrong_usage};

const ON: [&str; 4] = ["on", "1", "true", "enabled"];
const OFF: [&str; 4] = ["off", "0", "false", "disabled"];

/// `words` are the program's name, a command and what follows it.
pub fn translate(mut words: Vec<OsString>, program: &Command) -> Result<Vec<OsString>> {
    let first = words.get(1).map(|word| word.to_string_lossy()).unwrap_or_default();
    let Some(command) = program.find_subcommand(&*first) else {
        let remedy = "write run, serve or bench before it";
        return if is_word(&first) { Err(wrong_usage(format!("{first} is no command; {remedy}"))) } else { Ok(words) };
    };
    let rest = words.split_off(2);
    let escapes = !rest.iter().any(|word| word == "--no-escape");
    let (mut rest, mut line) = (rest.into_iter().peekable(), Line { escapes, ..Line::default() });
    while let Some(word) = rest.next() {
        match word.to_str().filter(|word| word.starts_with('-')) {
            Some("--") => line.literal.extend(rest.by_ref()),
            Some(flag) => line.take_flag(flag, &mut rest, command)?,
            None => line.own.push(word),
        }
    }
    words.extend(line.into_words(command)?);
    Ok(words)
}

/// A command's arguments, sorted.
#[derive(Default)]
struct Line {
    escapes: bool,
    /// Our own flags and arguments, in order.
    own: Vec<OsString>,
    /// What is never a flag.
    literal: Vec<OsString>,
    models: Vec<OsString>,
    repositories: Vec<String>,
    files: Vec<String>,
    prompt: Option<String>,
    /// What was given for the keys, and for the values.
    cache_types: [Vec<String>; 2],
    batches: Vec<OsString>,
    micro_batches: Vec<OsString>,
}

impl Line {
    fn take_flag(
        &mut self,
        word: &str,
        rest: &mut Peekable<impl Iterator<Item = OsString>>,
        command: &Command,
    ) -> Result<()> {
        let (typed, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        // llama.cpp takes `--top_k` too.
        let flag = if typed.starts_with("--") { typed.replace('_', "-") } else { typed.to_owned() };
        let Some(meaning) = spellings::meaning(&flag, command) else {
            match own_flag(&flag, command) {
                Some(own) => {
                    let value = attached
                        .map(Into::into)
                        .or_else(|| takes_value(own).then(|| rest.next_if(|next| is_value(next, own)))?);
                    return self.push(own, value, command);
                }
                None if is_word(&flag) => {
                    return Err(wrong_usage(format!("{} has no flag {flag}; see --help", command.get_name())));
                }
                None => self.own.push(word.into()),
            }
            return Ok(());
        };
        if let Meaning::Always(_) | Meaning::Never = meaning {
            return accept(&flag, meaning, attached, rest);
        }
        let own = match meaning {
            Meaning::Flag(name) | Meaning::Text(name) => own_flag(&format!("--{name}"), command),
            Meaning::NoEscapes => return Ok(()),
            _ => None,
        };
        if let Some(own) = own.filter(|own| !takes_value(own)) {
            return self.push(own, attached.map(Into::into), command);
        }
        let value = attached.map(Into::into).or_else(|| rest.next());
        let value: OsString = value.ok_or_else(|| wrong_usage(format!("{flag} needs a value")))?;
        let text = || value.to_str().map(str::to_owned).ok_or_else(|| wrong_usage(format!("{flag} needs UTF-8")));
        let unescaped = || text().map(|text| if self.escapes { unescape(&text) } else { text });
        match (meaning, own) {
            (Meaning::Text(_), Some(own)) => self.push(own, Some(unescaped()?.into()), command)?,
            // llama-bench times each device of a list, and joins those of one run with slashes.
            (Meaning::Flag("device"), Some(own)) if own_flag("--all-devices", command).is_some() => {
                self.own.extend(text()?.contains(',').then(|| "--all-devices".into()));
                self.push(own, Some(text()?.replace('/', ",").into()), command)?;
            }
            (_, Some(own)) => self.push(own, Some(value), command)?,
            (Meaning::Fixed, _) if value == "-1" => {}
            (Meaning::Fixed, _) => {
                return Err(wrong_usage(format!(
                    "{flag} {} is not supported, since onecopy always works as with {flag} -1",
                    text()?
                )));
            }
            (Meaning::Prompt, _) => self.prompt = Some(unescaped()?),
            (Meaning::Repository, _) => self.repositories.push(text()?),
            (Meaning::FileOfRepository, _) => self.files.push(text()?),
            (Meaning::CacheType, _) => self.cache_types[usize::from(flag.ends_with('v'))].push(text()?.to_lowercase()),
            (Meaning::MicroBatch, _) => self.micro_batches.push(flag_with("batch", &expanded(&text()?)?)),
            _ if value.as_encoded_bytes().starts_with(b"-") => {
                self.models.push(std::path::Path::new(".").join(value).into())
            }
            _ => self.models.push(value),
        }
        Ok(())
    }

    /// Adds one of our flags. Its value is joined to it, and so may start with a dash.
    fn push(&mut self, flag: &clap::Arg, mut value: Option<OsString>, command: &Command) -> Result<()> {
        let long = flag.get_long().unwrap_or_default();
        if let Some(list) = value.as_ref().and_then(|value| value.to_str()).filter(|_| sweeps(flag, command)) {
            value = Some(expanded(list)?.into());
        }
        let word = value.map_or_else(|| format!("--{long}").into(), |value| flag_with(long, &value));
        if long == "cache-type" && !sweeps(flag, command) {
            self.cache_types = Default::default();
        }
        if long == "batch" { &mut self.batches } else { &mut self.own }.push(word);
        Ok(())
    }

    fn into_words(mut self, command: &Command) -> Result<Vec<OsString>> {
        let takes_several = command.get_positionals().any(|own| own.get_id() == "models");
        // Where flags take no lists, the last of each counts.
        if own_flag("--repetitions", command).is_none() {
            self.cache_types.iter_mut().for_each(keep_last);
        }
        if !takes_several {
            keep_last(&mut self.models);
            [&mut self.repositories, &mut self.files].into_iter().for_each(keep_last);
        }
        if !self.files.is_empty() && self.files.len() != self.repositories.len() {
            return Err(wrong_usage("each -hff needs its -hf"));
        }
        for (index, list) in self.repositories.iter().enumerate() {
            self.models.extend(list.split(',').map(|repository| on_hub(repository, self.files.get(index)).into()));
        }
        if self.models.len() > 1 && !takes_several {
            return Err(wrong_usage(format!("{} takes one model, with -m or with -hf", command.get_name())));
        }
        let cache_type = match self.cache_types.map(|types| types.join(",")) {
            [keys, values] if keys == values || values.is_empty() => keys,
            [keys, values] if keys.is_empty() => values,
            [keys, values] => {
                return Err(wrong_usage(format!(
                    "-ctk is {keys} and -ctv is {values}; keys and values have one type here"
                )));
            }
        };
        self.own.extend((!cache_type.is_empty()).then(|| flag_with("cache-type", &cache_type)));
        // Every flag has been joined to its value by now.
        let arguments = self.own.iter().filter(|word| !word.as_encoded_bytes().starts_with(b"-")).count();
        match self.models.len() + arguments + self.literal.len() {
            0 if self.prompt.is_some() => return Err(wrong_usage("-p needs a MODEL too, with -m or with -hf")),
            2.. if self.prompt.is_some() => {
                return Err(wrong_usage("-p takes one argument; put quotes around the prompt"));
            }
            _ => {}
        }
        self.literal.extend(self.prompt.map(Into::into));
        let batches = if self.micro_batches.is_empty() { self.batches } else { self.micro_batches };
        let end = Vec::from_iter((!self.literal.is_empty()).then(|| "--".into()));
        Ok([self.models, batches, self.own, end, self.literal].concat())
    }
}

/// Whether it is a flag of several letters after one dash, which clap would read as a run of short ones.
fn is_word(flag: &str) -> bool {
    matches!(flag.as_bytes(), [b'-', first, second, ..] if first.is_ascii_alphabetic() && second.is_ascii_alphabetic())
}

fn keep_last<T>(values: &mut Vec<T>) {
    values.drain(..values.len().saturating_sub(1));
}

fn takes_value(flag: &clap::Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Set | ArgAction::Append) && !flag.is_require_equals_set()
}

/// Whether a word that follows one of our flags is its value, and not the next flag.
fn is_value(word: &OsStr, flag: &clap::Arg) -> bool {
    let is_flag = matches!(word.as_encoded_bytes(), [b'-', b'-' | b'a'..=b'z' | b'A'..=b'Z', ..]);
    flag.is_allow_hyphen_values_set() || !is_flag || word.as_encoded_bytes().contains(&b' ')
}

/// Whether each of the flag's values is one case of a benchmark.
fn sweeps(flag: &clap::Arg, command: &Command) -> bool {
    flag.get_value_delimiter().is_some() && own_flag("--repetitions", command).is_some()
}

fn expanded(list: &str) -> Result<String> {
    ranges::expand(list).map_err(wrong_usage)
}

fn flag_with(long: &str, value: &impl AsRef<OsStr>) -> OsString {
    OsString::from_iter([OsStr::new(&format!("--{long}=")), value.as_ref()])
}

/// Passes over a flag that changes nothing, unless its value asks for something else.
fn accept(
    flag: &str,
    meaning: Meaning,
    attached: Option<&str>,
    rest: &mut Peekable<impl Iterator<Item = OsString>>,
) -> Result<()> {
    let (words, others) = if let Meaning::Always(others) = meaning { (ON, others) } else { (OFF, &[][..]) };
    // These are the values that llama.cpp has. Anything else that follows is one of our arguments.
    let known = [&ON[..], &OFF, &["auto", "none", "layer", "row", "tensor", "deepseek", "deepseek-legacy"]].concat();
    let is_value =
        |next: &OsString| next.to_str().is_some_and(|list| list.split(',').all(|each| known.contains(&each)));
    let following = || rest.next_if(|next| meaning != Meaning::Always(&[]) && is_value(next))?.into_string().ok();
    let value = attached.map(str::to_owned).or_else(following);
    match value.as_deref().unwrap_or("on").split(',').all(|each| words.contains(&each) || others.contains(&each)) {
        true => Ok(()),
        false => {
            let (given, only) =
                (value.map(|value| format!(" {value}")).unwrap_or_default(), others.last().unwrap_or(&words[0]));
            Err(wrong_usage(format!(
                "{flag}{given} is not supported, since onecopy always works as with {flag} {only}"
            )))
        }
    }
}

/// A name that no folder here can be taken for.
fn on_hub(repository: &str, file: Option<&String>) -> String {
    let repository = file
        .map_or(repository.to_owned(), |file| format!("{}:{file}", repository.split(':').next().unwrap_or_default()));
    let has_host = ["hf.co/", "huggingface.co/", "https://"].iter().any(|host| repository.starts_with(host));
    if has_host { repository } else { format!("hf.co/{repository}") }
}

fn unescape(text: &str) -> String {
    let (mut characters, mut plain) = (text.chars().peekable(), String::new());
    while let Some(character) = characters.next() {
        plain.push(match characters.next_if(|next| character == '\\' && "nrt'\"\\".contains(*next)) {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            escaped => escaped.unwrap_or(character),
        });
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words after the command, with a bar between each two.
    fn translated(line: &str) -> Result<String> {
        let words = translate(format!("onecopy {line}").split(' ').map(Into::into).collect(), &crate::command())?;
        crate::command().try_get_matches_from(&words)?;
        Ok(words[2..].join(OsStr::new("|")).into_string().unwrap())
    }

    #[test]
    fn llama_cpps_lines_become_ours() {
        for (line, expected) in [
            (r"run -p a\nb\\n\q -sys -x -m -y.gguf", "./-y.gguf|--system=-x|--|a\nb\\n\\q"),
            (r"run -hf a/b:Q8_0 --no-escape -p -\n -no-cnv", "hf.co/a/b:Q8_0|--raw|--|-\\n"),
            ("run -hf a/b:Q8_0 -hff c.gguf -fa --jinja -st", "hf.co/a/b:c.gguf|--single-turn"),
            ("run m -fa on on -ngl -1 --top_k 3 -n5 -r User:", "m|on|--gpu-layers=-1|--top-k=3|-n5|--stop=User:"),
            ("run m --stop -fa --think Hi -- -hf", "m|--stop=-fa|--think|Hi|--|-hf"),
            ("plan m -ub 64 -b 9000 -ctv Q8_0 -cmoe -sm layer", "--batch=64|m|--cpu-moe|--cache-type=q8_0"),
            (
                "bench -m a -m b -p 1-8*2,9 -r 2 -d 0-5+2 -mmp 0",
                "a|b|--n-prompt=1,2,4,8,9|--repetitions=2|--depth=0,2,4",
            ),
            (
                "bench -dev Vulkan0,none -ctk f16,q8_0 -ctv f16,q8_0",
                "--all-devices|--device=Vulkan0,none|--cache-type=f16,q8_0",
            ),
            ("plan -m a -m b -ctk f16 -ctk q8_0", "b|--cache-type=q8_0"),
            ("plan -ctk q8_0 --cache-type f16", "--cache-type=f16"),
            ("pull -hf a/b", "hf.co/a/b"),
            ("rm -- -fa", "--|-fa"),
        ] {
            assert_eq!(translated(line).unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn any_other_flag_is_refused_by_its_name() {
        for (line, cause) in [
            ("run m -ts 1,1", "run has no flag -ts"),
            ("-hf a/b", "-hf is no command"),
            ("devices -hf", "devices has no flag -hf"),
            ("run m -ngl99", "no flag -ngl99"),
            ("run -p Hello", "needs a MODEL"),
            ("run m -p Paris is", "quotes"),
            ("run m -no-kvu", "-no-kvu"),
            ("run m -np 2", "-np"),
            ("run m --mlock", "--mlock"),
            ("run m -fa off", "-fa off is not supported"),
            ("run m --mmap", "--mmap is not supported"),
            ("run m --no-mmproj-offload", "--no-mmproj-offload is not supported"),
            ("run m --image-min-tokens 1024", "--image-min-tokens 1024 is not supported"),
            ("run m -sm row", "-sm row"),
            ("run m -ctk q8_0 -ctv f16", "one type"),
            ("run -m a -hf b/c", "one model"),
            ("run -hf", "-hf needs a value"),
            ("run m --system --raw", "--system"),
            ("plan m -ngl 1,2", "1,2"),
            ("bench -fa 0,1", "-fa 0,1"),
            ("bench -p 8-1", "must rise"),
            ("bench -p 0-9*2", "must rise"),
        ] {
            let error = translated(line).unwrap_err().to_string();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
