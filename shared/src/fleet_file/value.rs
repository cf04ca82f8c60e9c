//! TOML values that remember their key and place, so that every refusal can name both.

use std::fmt::Display;
use std::ops::Range;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::interpolate::{self, Names};
use super::source::{Located, SourceText};
use crate::base::text::{Invalid, printable, quoted};
use crate::spec::rule::BrokenRule;
use crate::spec::template::Template;

#[derive(Clone)]
pub struct Value<'a> {
    source: &'a SourceText<'a>,
    path: String,
    key: &'a Spanned<std::borrow::Cow<'a, str>>,
    raw: &'a Spanned<DeValue<'a>>,
}

pub struct Table<'a> {
    source: &'a SourceText<'a>,
    path: String,
    span: Range<usize>,
    raw: &'a DeTable<'a>,
}

impl<'a> Value<'a> {
    pub fn key(&self) -> &'a str {
        self.key.get_ref()
    }

    pub fn parsed_key<T: FromStr<Err = Invalid>>(&self) -> Result<T, Located> {
        self.key().parse().map_err(|problem: Invalid| self.blame_key(problem))
    }

    pub fn blame_key(&self, problem: impl Display) -> Located {
        Located { span: self.key.span(), ..self.blame(problem) }
    }

    pub fn blame(&self, problem: impl Display) -> Located {
        Located { span: self.raw.span(), message: format!("{}: {problem}", self.path) }
    }

    pub fn expected(&self, wanted: &str) -> Located {
        let found = match self.raw.get_ref() {
            DeValue::String(_) => "a string",
            DeValue::Integer(_) | DeValue::Float(_) => "a number",
            DeValue::Boolean(_) => "a boolean",
            DeValue::Datetime(_) => "a date",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.blame(format_args!("expected {wanted}, found {found}"))
    }

    pub fn raw(&self) -> &'a DeValue<'a> {
        self.raw.get_ref()
    }

    pub fn was_looked_up(&self) -> bool {
        self.source.looked_up.borrow().contains(&self.key.span().start)
    }

    pub fn is_table(&self) -> bool {
        self.raw.get_ref().is_table()
    }

    pub fn is_string(&self) -> bool {
        self.raw.get_ref().is_str()
    }

    pub fn table(&self) -> Result<Table<'a>, Located> {
        let raw = self.raw.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        Ok(Table { source: self.source, path: self.path.clone(), span: self.key.span(), raw })
    }

    pub fn list(&self) -> Option<Vec<Self>> {
        let items = self.raw.get_ref().as_array()?;
        Some(items.iter().map(|raw| Self { raw, ..self.clone() }).collect())
    }

    /// A command that is not a replica's, and so has none of a replica's variables.
    pub fn words(&self, example: &str) -> Result<Vec<String>, Located> {
        let words =
            self.list().ok_or_else(|| self.expected(&format!("a list such as {example}")))?;
        words.iter().map(|word| word.scalar("a string")).collect()
    }

    /// A string, with `--var` values filled in.
    pub fn string(&self) -> Result<String, Located> {
        let text = self.raw.get_ref().as_str().ok_or_else(|| self.expected("a string"))?;
        interpolate::plain(text, self.source.vars).map_err(|problem| self.blame(problem))
    }

    /// Any single value as it was written, so that `1.10` stays "1.10".
    pub fn written(&self, wanted: &str) -> Result<&'a str, Located> {
        match self.raw.get_ref() {
            DeValue::String(text) => Ok(text),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            DeValue::Float(number) => Ok(number.as_str()),
            DeValue::Array(_) | DeValue::Table(_) => Err(self.expected(wanted)),
            _ => Ok(self.source.text.get(self.raw.span()).unwrap_or_default()),
        }
    }

    /// Like [`Self::written`], with `--var` values filled in: a string can stand for a number.
    pub fn scalar(&self, wanted: &str) -> Result<String, Located> {
        interpolate::plain(self.written(wanted)?, self.source.vars).map_err(|why| self.blame(why))
    }

    pub fn template(&self, names: &Names) -> Result<Template, Located> {
        interpolate::template(self.written("a string")?, self.source.vars, names)
            .map_err(|problem| self.blame(problem))
    }

    pub fn parsed<T: FromStr<Err = Invalid>>(&self) -> Result<T, Located> {
        self.string()?.parse().map_err(|problem: Invalid| self.blame(problem))
    }

    /// A value that may be written bare or in quotes, such as a size, a duration or a port.
    pub fn amount<T: FromStr<Err = Invalid>>(&self) -> Result<T, Located> {
        self.scalar("a single value")?.parse().map_err(|problem: Invalid| self.blame(problem))
    }

    pub fn whole_number(&self, most: u32) -> Result<u32, Located> {
        let text = self.scalar("a whole number")?;
        (text.trim().parse().ok()).filter(|number| *number <= most).ok_or_else(|| {
            self.blame(format_args!(
                "expected a whole number from 0 to {most}, found {}",
                quoted(&text)
            ))
        })
    }

    pub fn time_or_false(&self) -> Result<Option<crate::base::units::Period>, Located> {
        match self.boolean() {
            Ok(false) => Ok(None),
            Ok(true) => Err(self.blame("give a time such as \"2m\", or false")),
            Err(_) => self.amount().map(Some),
        }
    }

    pub fn boolean(&self) -> Result<bool, Located> {
        self.scalar("true or false")?.parse().map_err(|_| self.expected("true or false"))
    }
}

impl<'a> Table<'a> {
    pub fn root(source: &'a SourceText<'a>, raw: &'a DeTable<'a>) -> Self {
        Self { source, path: String::new(), span: 0..0, raw }
    }

    /// In the order of the file.
    pub fn values(&self) -> Vec<Value<'a>> {
        let mut values: Vec<_> = self.raw.iter().map(|(key, raw)| self.child(key, raw)).collect();
        values.sort_by_key(|value| value.key.span().start);
        values
    }

    fn child(
        &self,
        key: &'a Spanned<std::borrow::Cow<'a, str>>,
        raw: &'a Spanned<DeValue<'a>>,
    ) -> Value<'a> {
        let name = printable(&key.get_ref().chars().take(80).collect::<String>());
        let path = if self.path.is_empty() { name } else { format!("{}.{name}", self.path) };
        Value { source: self.source, path, key, raw }
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        let (key, raw) = self.raw.get_key_value(key)?;
        if cfg!(debug_assertions) {
            self.source.looked_up.borrow_mut().insert(key.span().start);
        }
        Some(self.child(key, raw))
    }

    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Located>,
    ) -> Result<Option<T>, Located> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn amount_or<T: FromStr<Err = Invalid>>(
        &self,
        key: &str,
        default: T,
    ) -> Result<T, Located> {
        Ok(self.read(key, Value::amount)?.unwrap_or(default))
    }

    /// Reads a key that holds one value or a list of them.
    pub fn each<T>(
        &self,
        key: &str,
        read: impl FnMut(&Value<'a>) -> Result<T, Located>,
    ) -> Result<Vec<T>, Located> {
        let values = self.get(key).map(|value| value.list().unwrap_or_else(|| vec![value]));
        values.iter().flatten().map(read).collect()
    }

    /// The values of a table within this one, whose keys are the writer's own.
    pub fn entries(&self, key: &str) -> Result<Vec<Value<'a>>, Located> {
        Ok(self.read(key, Value::table)?.map(|table| table.values()).unwrap_or_default())
    }

    /// A table within this one. If the file lacks it, it is empty.
    pub fn section(&self, key: &str) -> Result<Self, Located> {
        static EMPTY: std::sync::LazyLock<DeTable> = std::sync::LazyLock::new(DeTable::new);
        Ok(self.read(key, Value::table)?.unwrap_or_else(|| Self::root(self.source, &EMPTY)))
    }

    pub fn required(&self, key: &str) -> Result<Value<'a>, Located> {
        self.get(key).ok_or_else(|| self.blame(key, format_args!("`{key}` is missing")))
    }

    /// Points at the deepest part of the dotted `key` that the file has, or else at this table.
    pub fn blame(&self, key: &str, problem: impl Display) -> Located {
        let (first, rest) = key.split_once('.').unwrap_or((key, ""));
        match self.get(first) {
            Some(value) => match value.table() {
                Ok(table) if !rest.is_empty() => table.blame(rest, problem),
                _ => value.blame(problem),
            },
            None => {
                Located { span: self.span.clone(), message: format!("{}: {problem}", self.path) }
            }
        }
    }

    /// Points a broken rule at its key.
    pub fn locate(&self, check: Result<(), BrokenRule>) -> Result<(), Located> {
        check.map_err(|broken| self.blame(broken.key, broken.problem))
    }
}
