//! Translates llama.cpp's grammars (GBNF) to the Lark that llguidance reads.
//!
//! GBNF has no lexer, and llguidance's is greedy: with `[a-z]+` as a lexeme, `[a-z]+ "s"` would never end. So a grammar
//! with no recursion becomes one lexeme, and in any other each lexeme is one character. Both keep the language exactly.

use std::collections::HashMap;

const MAX_BYTES: usize = 1 << 20;
/// Groups and repetitions count as rules, since each becomes one.
const MAX_RULES: usize = 10_000;
const MAX_DEPTH: usize = 100;
const MAX_REPEATS: u32 = 10_000;
/// Stands before a rule's number until the case of its name is known. Lark's strings and classes have it only escaped.
const NAME: char = '\u{1}';
const NOTHING: &str = "\"\"";

type Parsed<T> = Result<T, String>;

/// The error is a clause that says what is wrong, and on which line.
pub fn to_lark(grammar: &str) -> Parsed<String> {
    if grammar.len() > MAX_BYTES {
        return Err(format!("it is longer than {} MiB", MAX_BYTES >> 20));
    }
    let mut parser = Parser { rest: grammar, numbers: HashMap::new(), rules: Vec::new() };
    if let Err(cause) = parser.definitions() {
        let line = 1 + grammar[..grammar.len() - parser.rest.len()].matches('\n').count();
        return Err(format!("line {line} {cause}"));
    }
    let Parser { numbers, rules, .. } = parser;
    if let Some((name, _)) = numbers.iter().filter(|&(_, &rule)| rules[rule].is_none()).min_by_key(|&(_, rule)| rule) {
        return Err(format!("it uses the rule {name}, and does not define it"));
    }
    let root = *numbers.get("root").ok_or("it has no rule that is named root")?;
    let rules = Vec::from_iter(rules.into_iter().flatten());
    let (used, is_recursive) = reach(&rules, root);
    let lines: String = used.iter().map(|&rule| format!("{NAME}{rule}: {}\n", rules[rule])).collect();
    // In Lark, a name in capitals is a lexeme's.
    Ok(format!("start: {NAME}{root}\n{lines}").replace(NAME, if is_recursive { "r" } else { "R" }))
}

/// The rules that `root` leads to, and whether any of them leads to itself.
fn reach(rules: &[String], root: usize) -> (Vec<usize>, bool) {
    let named_in = |rule: usize| {
        let number = |after: &str| after.split(|letter: char| !letter.is_ascii_digit()).next()?.parse::<usize>().ok();
        rules[rule].split(NAME).skip(1).filter_map(number)
    };
    let (mut is_seen, mut is_on_path) = (vec![false; rules.len()], vec![false; rules.len()]);
    let (mut path, mut used, mut is_recursive) = (vec![(root, named_in(root))], Vec::new(), false);
    while let Some((rule, names)) = path.last_mut() {
        (is_seen[*rule], is_on_path[*rule]) = (true, true);
        match names.next() {
            Some(next) if is_seen[next] => is_recursive |= is_on_path[next],
            Some(next) => path.push((next, named_in(next))),
            None => {
                is_on_path[*rule] = false;
                used.extend(path.pop().map(|(rule, _)| rule));
            }
        }
    }
    (used, is_recursive)
}

struct Parser<'a> {
    rest: &'a str,
    numbers: HashMap<&'a str, usize>,
    /// Each rule's right side in Lark, once it is defined.
    rules: Vec<Option<String>>,
}

impl<'a> Parser<'a> {
    fn definitions(&mut self) -> Parsed<()> {
        self.skip_space(true);
        while !self.rest.is_empty() {
            let rule = self.named_rule()?.ok_or_else(|| self.unexpected("a rule's name"))?;
            self.skip_space(false);
            self.expect("::=")?;
            self.skip_space(true);
            self.rules[rule] = Some(self.alternatives(0)?);
            if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
                return Err(self.unexpected("the end of the rule"));
            }
            self.skip_space(true);
        }
        Ok(())
    }

    /// `depth` counts the parentheses around them, within which a rule may have several lines.
    fn alternatives(&mut self, depth: usize) -> Parsed<String> {
        let mut all = vec![self.sequence(depth)?];
        while self.take("|") {
            self.skip_space(true);
            all.push(self.sequence(depth)?);
        }
        Ok(all.join(" | "))
    }

    fn sequence(&mut self, depth: usize) -> Parsed<String> {
        let mut items = Vec::new();
        while let Some(mut item) = self.item(depth)? {
            self.skip_space(depth > 0);
            while let Some((least, most)) = self.repetition()? {
                let body = match most {
                    Some(0) => NOTHING.to_owned(),
                    Some(most) => format!("{item}{{{least},{most}}}"),
                    None => format!("{item}{{{least},}}"),
                };
                item = self.unnamed_rule(body)?;
                self.skip_space(depth > 0);
            }
            items.push(item);
        }
        Ok(if items.is_empty() { NOTHING.into() } else { items.join(" ") })
    }

    fn item(&mut self, depth: usize) -> Parsed<Option<String>> {
        Ok(Some(if self.take("\"") {
            let mut characters = Vec::new();
            while !self.take("\"") {
                characters.push(serde_json::Value::from(String::from(self.character()?)).to_string());
            }
            if characters.is_empty() { NOTHING.into() } else { format!("({})", characters.join(" ")) }
        } else if self.take("[") {
            self.class()?
        } else if self.take(".") {
            "/(?s:.)/".into()
        } else if self.take("(") {
            if depth == MAX_DEPTH {
                return Err(format!("is nested more than {MAX_DEPTH} deep"));
            }
            self.skip_space(true);
            let body = self.alternatives(depth + 1)?;
            self.expect(")")?;
            self.unnamed_rule(body)?
        } else if self.rest.starts_with(['<', '!']) {
            return Err("names a token, and only text can be matched".into());
        } else {
            return Ok(self.named_rule()?.map(|rule| format!("{NAME}{rule}")));
        }))
    }

    /// What follows a `[`.
    fn class(&mut self) -> Parsed<String> {
        let (negation, mut ranges) = (if self.take("^") { "^" } else { "" }, String::new());
        while !self.take("]") {
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.take("-") { self.character()? } else { first };
            // A range that runs backwards has no characters.
            if first <= last {
                ranges += &format!(r"\x{{{:X}}}-\x{{{:X}}}", u32::from(first), u32::from(last));
            }
        }
        if ranges.is_empty() {
            Err("has a class with no characters".into())
        } else {
            Ok(format!("/[{negation}{ranges}]/"))
        }
    }

    fn character(&mut self) -> Parsed<char> {
        let mut next = || {
            let character = self.rest.chars().next().ok_or("ends inside a string or a class")?;
            self.rest = &self.rest[character.len_utf8()..];
            Parsed::Ok(character)
        };
        let digits = match next()? {
            '\\' => match next()? {
                'x' => 2,
                'u' => 4,
                'U' => 8,
                't' => return Ok('\t'),
                'r' => return Ok('\r'),
                'n' => return Ok('\n'),
                itself @ ('\\' | '"' | '[' | ']' | '-') => return Ok(itself),
                other => return Err(format!("has the unknown escape \\{other}")),
            },
            plain => return Ok(plain),
        };
        let code = (0..digits).try_fold(0, |code, _| Some(code << 4 | next().ok()?.to_digit(16)?));
        code.and_then(char::from_u32).ok_or_else(|| format!("needs the {digits} hexadecimal digits of a character"))
    }

    /// The least and the most times that the item before it may come, if there is such an operator here.
    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        let short = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, bounds)) = short.into_iter().find(|(operator, _)| self.take(operator)) {
            return Ok(Some(bounds));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let least = self.count()?.ok_or_else(|| self.unexpected("a number"))?;
        let most = if self.take(",") { self.count()? } else { Some(least) };
        self.expect("}")?;
        match most {
            Some(most) if most < least => Err(format!("repeats at least {least} times and at most {most}")),
            _ => Ok(Some((least, most))),
        }
    }

    fn count(&mut self) -> Parsed<Option<u32>> {
        self.skip_space(true);
        let digits = self.take_while(|letter| letter.is_ascii_digit());
        self.skip_space(true);
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(count @ ..=MAX_REPEATS) => Ok(Some(count)),
            _ => Err(format!("repeats something more than {MAX_REPEATS} times")),
        }
    }

    fn named_rule(&mut self) -> Parsed<Option<usize>> {
        let name = self.take_while(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        if !name.is_empty() && !self.numbers.contains_key(name) {
            let rule = self.add(None)?;
            self.numbers.insert(name, rule);
        }
        Ok(self.numbers.get(name).copied())
    }

    /// Lark allows little nesting, so what is nested gets a name.
    fn unnamed_rule(&mut self, body: String) -> Parsed<String> {
        self.add(Some(body)).map(|rule| format!("{NAME}{rule}"))
    }

    fn add(&mut self, body: Option<String>) -> Parsed<usize> {
        if self.rules.len() == MAX_RULES {
            return Err(format!("takes it past {MAX_RULES} rules, groups and repetitions"));
        }
        self.rules.push(body);
        Ok(self.rules.len() - 1)
    }

    /// Skips comments too.
    fn skip_space(&mut self, with_line_ends: bool) {
        let is_line_end = |letter| letter == '\r' || letter == '\n';
        loop {
            self.take_while(|letter| letter == ' ' || letter == '\t' || with_line_ends && is_line_end(letter));
            if !self.take("#") {
                return;
            }
            self.take_while(|letter| !is_line_end(letter));
        }
    }

    fn take_while(&mut self, test: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|letter| !test(letter)).unwrap_or(self.rest.len()));
        taken
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.take(text) { Ok(()) } else { Err(self.unexpected(text)) }
    }

    fn unexpected(&self, wanted: &str) -> String {
        format!("should have {wanted} at {:?}", format!("{:.20}", self.rest.lines().next().unwrap_or_default()))
    }
}
