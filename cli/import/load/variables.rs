//! Compose's `$NAME` and `${NAME:-default}`, and its way of splitting a command into words.

use std::collections::BTreeMap;

use shared::base::text::{Invalid, quoted};
use shared::invalid;
use shared::spec::secret::{is_secret, looks_secret};

/// A pair of these encloses the name of a secret. No value of Compose's holds one.
pub const MARK: char = '\0';
const MAX_DEPTH: usize = 16;
const MAX_FILLED_BYTES: usize = 1 << 20;

pub fn secret_hole(name: &str) -> String {
    format!("{MARK}{name}{MARK}")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// A variable that looks secret becomes a secret.
    Environment,
    /// The value of a setting whose own name looks secret: every variable in it becomes one.
    Secret,
    /// `PWD` and `HOME` have values, as a shell would give them to Compose.
    Path,
    Elsewhere,
}

impl Place {
    pub fn of_variable(name: &str) -> Self {
        if looks_secret(name) { Self::Secret } else { Self::Environment }
    }
}

/// A variable without a value or a default, which was taken as empty.
pub struct Unset {
    pub name: String,
    /// The text after its `?`, if the file insists on a value.
    pub demand: Option<String>,
}

/// From `.env` and `--var`. The caller's own environment is never read.
#[derive(Default, Clone)]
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
    pub fn trace(&self, text: &str, place: Place) -> Result<(String, Vec<Unset>), Invalid> {
        let mut filling = Filling { variables: self, unset: Vec::new() };
        Ok((filling.fill(text, place, MAX_DEPTH)?, filling.unset))
    }

    pub fn fill(&self, text: &str, place: Place) -> Result<String, Invalid> {
        Ok(self.trace(text, place)?.0)
    }
}

struct Filling<'a> {
    variables: &'a Variables,
    unset: Vec<Unset>,
}

impl Filling<'_> {
    fn fill(&mut self, mut text: &str, place: Place, depth: usize) -> Result<String, Invalid> {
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

    fn evaluate(
        &mut self,
        expression: &str,
        place: Place,
        depth: usize,
    ) -> Result<String, Invalid> {
        let (name, rest) = name_at_start(expression);
        let operation = rest.strip_prefix(':').unwrap_or(rest);
        let value = self.variables.0.get(name);
        let value = value.filter(|value| !(value.is_empty() && rest.starts_with(':')));
        if name.is_empty() || !(rest.is_empty() || operation.starts_with(['-', '+', '?'])) {
            return Err(invalid!("{} is not a variable", quoted(&format!("${{{expression}}}"))));
        }
        Ok(match (operation.chars().next(), value, place) {
            (Some('+'), Some(_), _) | (Some('-'), None, _) => {
                self.fill(&operation[1..], place, depth)?
            }
            (Some('+'), None, _) => String::new(),
            (_, Some(value), Place::Environment) if is_secret(name, value) => secret_hole(name),
            (_, Some(value), Place::Secret) if !value.is_empty() => secret_hole(name),
            (_, Some(value), _) => value.replace(MARK, ""),
            // An empty password could leave a door open.
            (_, None, Place::Secret) => secret_hole(name),
            (_, None, Place::Environment) if looks_secret(name) => secret_hole(name),
            (_, None, Place::Path) if name == "PWD" => ".".into(),
            (_, None, Place::Path) if name == "HOME" => "~".into(),
            (demand, None, _) => {
                let demand = demand.map(|_| operation[1..].to_owned());
                self.unset.push(Unset { name: name.into(), demand });
                String::new()
            }
        })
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
        for bad in ["${A", "${}", "${A/x/y}", "${Aé}"] {
            assert!(fill(bad).is_err(), "{bad}");
        }
        let (_, unset) = known.trace("$B ${EMPTY?} ${EMPTY:?set it}", Place::Elsewhere).unwrap();
        let unset: Vec<_> = unset.iter().map(|it| (&*it.name, it.demand.as_deref())).collect();
        assert_eq!(unset, [("B", None), ("EMPTY", Some("set it"))]);
    }

    #[test]
    fn a_command_is_split_at_spaces_outside_quotes() {
        let split = words(r#" sh -c 'a "b"' "c \"d\" \n" e\ f "" #g "#).unwrap();
        assert_eq!(split, ["sh", "-c", "a \"b\"", "c \"d\" \\n", "e f", "", "#g"]);
        assert!(words("echo 'open").is_err());
    }
}
