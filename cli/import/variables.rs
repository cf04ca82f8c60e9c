//! Compose's `$NAME` and `${NAME:-default}`, and its way of splitting a command into words.

use std::collections::BTreeMap;

use shared::base::text::{Invalid, quoted};
use shared::invalid;
use shared::spec::secret::is_secret;

/// A pair of these encloses the name of a replica's variable. No value of Compose's holds one.
pub const MARK: char = '\0';
/// Begins such a name if it is a secret's.
pub const SECRET: char = '!';
const MAX_DEPTH: usize = 16;
const MAX_FILLED_BYTES: usize = 1 << 20;

pub fn hole(name: &str) -> String {
    format!("{MARK}{name}{MARK}")
}

pub fn secret_hole(name: &str) -> String {
    hole(&format!("{SECRET}{name}"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// A variable without a value, or with one that looks secret, becomes a secret.
    Environment,
    /// The value of a setting whose own name looks secret: every variable in it becomes one.
    Secret,
    /// A variable without a value is empty.
    EnvFile,
    Elsewhere,
}

/// From `.env` and `--var`. The caller's own environment is never read.
#[derive(Default)]
pub struct Variables(pub BTreeMap<String, String>);

fn name_at_start(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.split_at(if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { end })
}

/// What is within the braces that `text` has just opened, and what follows them.
fn enclosed(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    let end = text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

impl Variables {
    pub fn fill(&self, text: &str, place: Place) -> Result<String, Invalid> {
        self.fill_within(text, place, MAX_DEPTH)
    }

    fn fill_within(&self, mut text: &str, place: Place, depth: usize) -> Result<String, Invalid> {
        let depth = depth.checked_sub(1).ok_or(invalid!("its variables are nested too deeply"))?;
        let mut filled = String::new();
        while let Some((before, after)) = text.split_once('$') {
            filled.push_str(before);
            let expression;
            (expression, text) = match (after.strip_prefix('{'), name_at_start(after)) {
                (Some(rest), _) => enclosed(rest).ok_or(invalid!("a \"${{\" is never closed"))?,
                (None, ("", _)) => {
                    filled.push('$');
                    text = after.strip_prefix('$').unwrap_or(after);
                    continue;
                }
                (None, parts) => parts,
            };
            let is_password =
                filled.contains("://") && filled.ends_with(':') && text.starts_with('@');
            let place = if is_password && matches!(place, Place::Environment) {
                Place::Secret
            } else {
                place
            };
            filled.push_str(&self.evaluate(expression, place, depth)?);
            if filled.len() > MAX_FILLED_BYTES {
                return Err(invalid!("with its variables, it is over the limit of 1MiB"));
            }
        }
        Ok(filled + text)
    }

    fn evaluate(&self, expression: &str, place: Place, depth: usize) -> Result<String, Invalid> {
        let (name, rest) = name_at_start(expression);
        let operation = rest.strip_prefix(':').unwrap_or(rest);
        let value = self.0.get(name).filter(|value| !(value.is_empty() && rest.starts_with(':')));
        let is_sound =
            !name.is_empty() && (rest.is_empty() || operation.starts_with(['-', '+', '?']));
        let argument = || self.fill_within(&operation[1..], place, depth);
        match (operation.chars().next(), value, place) {
            _ if !is_sound => {
                Err(invalid!("{} is not a variable", quoted(&format!("${{{expression}}}"))))
            }
            (Some('+'), Some(_), _) | (Some('-'), None, _) => argument(),
            (Some('+'), None, _) => Ok(String::new()),
            (_, Some(value), Place::Environment) if is_secret(name, value) => Ok(secret_hole(name)),
            (_, Some(value), Place::Secret) if !value.is_empty() => Ok(secret_hole(name)),
            (_, Some(value), _) => Ok(value.replace(MARK, "")),
            (_, None, Place::Environment | Place::Secret) => Ok(secret_hole(name)),
            (None, None, Place::EnvFile) => Ok(String::new()),
            (_, None, Place::EnvFile | Place::Elsewhere) => Err(invalid!(
                "${{{name}}} has no value; pass --var {name}=VALUE, or set it in .env"
            )),
        }
    }
}

/// With a shell's quotes and backslashes, and nothing else of a shell: `#` begins no comment.
pub fn words(text: &str) -> Result<Vec<String>, Invalid> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut rest = text.chars();
    while let Some(next) = rest.next() {
        match (quote, next) {
            (None, ' ' | '\t' | '\n') => words.extend(word.take()),
            (None, '"' | '\'') => (quote, word) = (Some(next), Some(word.unwrap_or_default())),
            (Some(open), _) if open == next => quote = None,
            (None | Some('"'), '\\') => match rest.next() {
                None | Some('\n') => {}
                Some(plain) if quote.is_some() && !"\"\\$`".contains(plain) => {
                    word.get_or_insert_default().extend(['\\', plain]);
                }
                Some(escaped) => word.get_or_insert_default().push(escaped),
            },
            _ => word.get_or_insert_default().push(next),
        }
    }
    words.extend(word);
    if quote.is_some() { Err(invalid!("a quote is never closed")) } else { Ok(words) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_filled_in_as_compose_does() {
        let known =
            Variables([("A", "a"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into())).into());
        let fill = |text| known.fill(text, Place::Elsewhere).map_err(|why| why.0);
        let text = "$A/${A}/$$A/$${A}/${B:-${C:-${A}}}/${EMPTY:-d}/${EMPTY-d}/${A:+y}/${B+y}/$1/é$";
        assert_eq!(fill(text).unwrap(), "a/a/$A/${A}/a/d//y//$1/é$");
        for bad in ["${A", "${}", "${A/x/y}", "${Aé}", "${B}", "${EMPTY:?set it}"] {
            assert!(fill(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_command_is_split_at_spaces_outside_quotes() {
        let split = words(r#" sh -c 'a "b"' "c \"d\" \n" e\ f "" #g "#).unwrap();
        assert_eq!(split, ["sh", "-c", "a \"b\"", "c \"d\" \\n", "e f", "", "#g"]);
        assert!(words("echo 'open").is_err());
    }
}
