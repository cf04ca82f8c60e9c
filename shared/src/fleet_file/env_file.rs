//! Files of `NAME=value` lines.

use crate::base::text::{Invalid, quoted};
use crate::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Plain,
    Compose,
}

/// Values are text: nothing in them is expanded.
pub fn read(text: &str) -> Result<Vec<(String, String)>, Invalid> {
    let entries = entries(text, Dialect::Plain)?.into_iter();
    Ok(entries.filter_map(|(name, value)| Some((name, value?))).collect())
}

/// Each value is yet to have its variables filled in, so a `$` that means itself is doubled. A name
/// that stands alone has none.
pub fn read_for_compose(text: &str) -> Result<Vec<(String, Option<String>)>, Invalid> {
    entries(text, Dialect::Compose)
}

fn entries(text: &str, dialect: Dialect) -> Result<Vec<(String, Option<String>)>, Invalid> {
    let (mut entries, mut lines) = (Vec::new(), text.lines().zip(1..));
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export ").unwrap_or(line);
        // Compose also takes `NAME: value`.
        let is_separator = |c| c == '=' || (c == ':' && dialect == Dialect::Compose);
        let Some((name, value)) = line.split_once(is_separator) else {
            if dialect == Dialect::Plain || line.trim().contains(char::is_whitespace) {
                return Err(invalid!("line {number} is not NAME=value"));
            }
            entries.push((line.trim().to_owned(), None));
            continue;
        };
        let (name, trimmed) = (name.trim(), value.trim_start());
        let value = match trimmed.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let rest = lines.by_ref().map(|(line, _)| line);
                unquote(quote, dialect, std::iter::once(&trimmed[1..]).chain(rest))
                    .map_err(|why| invalid!("line {number}: the value of {} {why}", quoted(name)))?
            }
            _ => value.split(" #").next().unwrap_or_default().trim().to_owned(),
        };
        entries.push((name.to_owned(), Some(value)));
    }
    Ok(entries)
}

/// Reads on until the closing quote. Only double quotes know escapes.
fn unquote<'a>(
    quote: char,
    dialect: Dialect,
    lines: impl Iterator<Item = &'a str>,
) -> Result<String, &'static str> {
    let dollar = if dialect == Dialect::Compose { "$$" } else { "$" };
    let mut value = String::new();
    for line in lines {
        let mut rest = line.chars();
        while let Some(next) = rest.next() {
            match next {
                _ if next == quote => {
                    let after = rest.as_str().trim();
                    let is_end = after.is_empty() || after.starts_with('#');
                    return is_end.then_some(value).ok_or("goes on after its closing quote");
                }
                '$' if quote == '\'' => value.push_str(dollar),
                '\\' if dialect == Dialect::Compose
                    && quote == '\''
                    && rest.as_str().starts_with('\'') =>
                {
                    value.extend(rest.next());
                }
                '\\' if quote == '"' => match rest.next() {
                    Some('n') => value.push('\n'),
                    Some('t') => value.push('\t'),
                    Some('r') => value.push('\r'),
                    Some('$') => value.push_str(dollar),
                    Some(plain @ ('"' | '\\')) => value.push(plain),
                    other => value.extend(['\\'].into_iter().chain(other)),
                },
                _ => value.push(next),
            }
        }
        value.push('\n');
    }
    Err("has no closing quote")
}

#[cfg(test)]
mod tests {
    use super::read;

    #[test]
    fn environment_files_are_read_as_people_write_them() {
        let text = "# note\n\nA=1\nexport B = two words # note\nC=\"x\\n#y\" # note\nD='${A}\\n'\n\
                    E=\nF=a=b#c\nG=\"one\ntwo\"\n";
        let values: Vec<_> = read(text).unwrap().into_iter().map(|(_, v)| v).collect();
        assert_eq!(values, ["1", "two words", "x\n#y", "${A}\\n", "", "a=b#c", "one\ntwo"]);
        let error = |text| read(text).unwrap_err().0;
        assert_eq!(error("A=1\nhunter2"), "line 2 is not NAME=value");
        assert_eq!(error("A=\"open"), "line 1: the value of \"A\" has no closing quote");
    }
}
