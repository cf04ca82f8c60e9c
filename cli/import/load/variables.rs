//! Compose's `$NAME` and `${NAME:-default}`, and its way of splitting a command into words.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use shared::base::text::{Invalid, quoted};
use shared::invalid;
use shared::spec::secret;

/// A pair of these encloses the name of a secret. No value of Compose's holds one.
pub const MARK: char = '\0';
const MAX_DEPTH: usize = 16;
/// Of one value, and of all of a project's or a service's together.
pub const MAX_FILLED_BYTES: usize = 1 << 20;
/// So many are remembered of the unset names in one variable.
const MAX_UNSET: usize = 16;

/// `PWD` by itself is the working folder.
pub fn looks_secret(name: &str) -> bool {
    name != "PWD" && secret::looks_secret(name)
}

pub fn is_secret(name: &str, value: &str) -> bool {
    name != "PWD" && secret::is_secret(name, value)
}

/// The names of the secrets in a filled text.
pub fn holes(text: &str) -> impl Iterator<Item = &str> {
    text.split(MARK).skip(1).step_by(2)
}

pub fn secret_hole(name: &str) -> String {
    format!("{MARK}{name}{MARK}")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// A variable that looks secret becomes a secret.
    Environment,
    /// The value of a setting whose own name looks secret: every variable in it becomes one.
    Secret,
    /// `HOME` is `~`.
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
pub struct Variables {
    pub values: BTreeMap<String, String>,
    /// Where Compose would be run, without links. It is `PWD`.
    pub working_dir: Option<PathBuf>,
    derived: BTreeMap<String, Derivation>,
    size: usize,
}

/// What a variable's value no longer shows of those that it was built from.
#[derive(Clone)]
struct Derivation {
    as_path: String,
    has_secret: bool,
    unset: Vec<String>,
}

impl FromIterator<(String, String)> for Variables {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(values: T) -> Self {
        Self { values: values.into_iter().collect(), ..Self::default() }
    }
}

/// Refuses the first that the file insists on.
pub fn refuse_demanded(unset: &[Unset]) -> Result<(), Invalid> {
    let demanded = unset.iter().find_map(|it| Some((&it.name, it.demand.as_ref()?)));
    let Some((name, demand)) = demanded else { return Ok(()) };
    let demand = if demand.is_empty() { String::new() } else { format!(" ({})", quoted(demand)) };
    Err(invalid!("no value for ${{{name}}}{demand}. Set it in .env, or pass --var {name}=VALUE"))
}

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
        let mut filling = Filling { variables: self, unset: Vec::new(), seen: BTreeSet::new() };
        Ok((filling.fill(text, place, MAX_DEPTH)?, filling.unset))
    }

    pub fn fill(&self, text: &str, place: Place) -> Result<String, Invalid> {
        Ok(self.trace(text, place)?.0)
    }

    /// From a line of a file, which may refer to those before it.
    pub fn define(&mut self, name: &str, written: &str) -> Result<(), Invalid> {
        let (value, unset) = self.trace(written, Place::Elsewhere)?;
        let unset: BTreeSet<_> = unset.into_iter().map(|it| it.name).collect();
        let derivation = Derivation {
            as_path: self.fill(written, Place::Path)?,
            has_secret: self.fill(written, Place::Environment)?.contains(MARK),
            unset: unset.into_iter().take(MAX_UNSET).collect(),
        };
        self.size += value.len().max(derivation.as_path.len()) + derivation.unset.concat().len();
        if self.size > MAX_FILLED_BYTES {
            return Err(invalid!("filled in, the variables together are over the limit of 1MiB"));
        }
        self.values.insert(name.into(), value);
        self.derived.insert(name.into(), derivation);
        Ok(())
    }

    /// Those of `other` win.
    pub fn overlay(&mut self, other: &Self) {
        self.derived.retain(|name, _| !other.values.contains_key(name));
        self.derived.extend(other.derived.clone());
        self.values.extend(other.values.clone());
        self.working_dir.clone_from(&other.working_dir);
    }

    /// By its name, by its value, or by what that was built from.
    pub fn holds_secret(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| is_secret(name, value))
            || self.derived.get(name).is_some_and(|it| it.has_secret)
    }

    /// Those that were taken as empty in its value.
    pub fn unset_within(&self, name: &str, place: Place) -> Vec<Unset> {
        let names = self.derived.get(name).into_iter().flat_map(|it| &it.unset);
        let names = names.filter(|name| !(place == Place::Path && *name == "HOME"));
        names.map(|name| Unset { name: name.clone(), demand: None }).collect()
    }
}

struct Filling<'a> {
    variables: &'a Variables,
    unset: Vec<Unset>,
    seen: BTreeSet<String>,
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
        let variables = self.variables;
        let working_dir = variables.working_dir.as_ref().filter(|_| name == "PWD");
        let value = match variables.derived.get(name) {
            Some(derivation) if place == Place::Path => Some(&derivation.as_path),
            _ => variables.values.get(name),
        };
        let value = value.map(String::as_str).or(working_dir.and_then(|it| it.to_str()));
        let value = value.filter(|value| !(value.is_empty() && rest.starts_with(':')));
        if name.is_empty() || !(rest.is_empty() || operation.starts_with(['-', '+', '?'])) {
            return Err(invalid!("{} is not a variable", quoted(&format!("${{{expression}}}"))));
        }
        Ok(match (operation.chars().next(), value, place) {
            (Some('+'), Some(_), _) | (Some('-'), None, _) => {
                self.fill(&operation[1..], place, depth)?
            }
            (Some('+'), None, _) => String::new(),
            (_, Some(_), Place::Environment | Place::Secret) if variables.holds_secret(name) => {
                secret_hole(name)
            }
            (_, Some(value), Place::Secret) if !value.is_empty() && name != "PWD" => {
                secret_hole(name)
            }
            (_, Some(value), _) => {
                if self.seen.insert(name.into()) {
                    self.unset.extend(variables.unset_within(name, place));
                }
                value.replace(MARK, "")
            }
            // An empty password could leave a door open.
            (_, None, Place::Secret) => secret_hole(name),
            (_, None, Place::Environment) if looks_secret(name) => secret_hole(name),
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
            Variables::from_iter([("A", "a"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into())));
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
