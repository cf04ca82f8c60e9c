//! The forms that a fleet file's values take. The reader and the JSON Schema both work from these.

use serde_json::{Map, Value as Json, json};
use toml::de::DeValue;

use super::source::Located;
use super::value::{Table, Value};
use crate::base::text::nearest;

/// Its name, its value's shape, and what an editor shows of it.
pub struct Key(pub &'static str, pub Shape, pub &'static str);

pub enum Shape {
    Text,
    /// Any single value, taken as it was written.
    Scalar,
    Whole,
    Flag,
    Duration,
    /// A number, or a string with a unit or a prefix.
    Amount,
    /// This string and no other.
    Word(&'static str),
    List(&'static Shape),
    OneOrList(&'static Shape),
    Keys(&'static [Key]),
    /// One table with the keys of several lists.
    Merged(&'static [&'static [Key]]),
    /// A table whose keys are the writer's own.
    Named(&'static Shape),
    Either(&'static [Shape]),
    /// A key that is an error, with what to say of it.
    Refused(&'static str),
}

/// A program and its arguments.
pub const WORDS: Shape = Shape::List(&Shape::Scalar);

/// Keys that other tools have: each with a key of the tables where it is likely, and what to write.
const HABITS: [(&str, &str, &str); 7] = [
    ("environment", "env", "write `env`"),
    ("depends_on", "uses", "write `uses`"),
    ("build", "image", "write `image = { build = … }`"),
    ("healthcheck", "health", "write `health`"),
    ("canary", "update", "write `update.canary`"),
    ("cron", "schedule", "write `schedule`"),
    ("restart", "replicas", "a replica that exits is always started again"),
];

impl Shape {
    /// The one of this shape's forms that has the value's TOML type.
    fn form_of(&self, value: &Value) -> Option<&Self> {
        use DeValue::{Array, Boolean, Float, Integer, String, Table};
        match (self, value.raw()) {
            (Self::Either(forms), _) => forms.iter().find_map(|form| form.form_of(value)),
            (Self::List(_) | Self::OneOrList(_), Array(_))
            | (Self::Keys(_) | Self::Merged(_) | Self::Named(_), Table(_)) => Some(self),
            (Self::OneOrList(item), _) => item.form_of(value),
            (_, Array(_) | Table(_)) => None,
            (Self::Scalar, _)
            | (Self::Text | Self::Word(_), String(_))
            | (Self::Flag, String(_) | Boolean(_))
            | (Self::Whole | Self::Duration, String(_) | Integer(_))
            | (Self::Amount, String(_) | Integer(_) | Float(_)) => Some(self),
            _ => None,
        }
    }

    fn of_key(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Named(shape) => Some(shape),
            _ => self.keys().find(|key| key.0 == name).map(|key| &key.1),
        }
    }

    fn keys(&self) -> impl Iterator<Item = &'static Key> {
        let lists = match self {
            Self::Keys(keys) => std::slice::from_ref(keys),
            Self::Merged(lists) => lists,
            _ => &[],
        };
        lists.iter().copied().flatten()
    }

    fn valid_keys(&self) -> impl Iterator<Item = &'static Key> {
        self.keys().filter(|key| !matches!(key.1, Self::Refused(_)))
    }

    /// Visits every value in the table, in the order of the file, with its table's shape and the
    /// shape that it should have. It enters no value of the wrong type.
    fn walk(&self, table: &Table, visit: &mut Visit) -> Result<(), Located> {
        for value in table.values() {
            self.enter(self.of_key(value.key()), &value, visit)?;
        }
        Ok(())
    }

    fn enter(&self, shape: Option<&Self>, value: &Value, visit: &mut Visit) -> Result<(), Located> {
        visit(self, shape, value)?;
        match shape.and_then(|shape| shape.form_of(value)) {
            Some(Self::List(item) | Self::OneOrList(item)) => {
                for value in value.list().unwrap_or_default() {
                    self.enter(Some(item), &value, visit)?;
                }
                Ok(())
            }
            Some(form @ (Self::Keys(_) | Self::Merged(_) | Self::Named(_))) => {
                form.walk(&value.table()?, visit)
            }
            _ => Ok(()),
        }
    }

    /// Values of the wrong type are left to the reader, which knows better what to say of them.
    pub fn refuse_unknown_keys(&self, table: &Table) -> Result<(), Located> {
        self.walk(table, &mut |within, shape, value| match shape {
            Some(Self::Refused(why)) => Err(value.blame_key(why)),
            Some(_) => Ok(()),
            None if value.key() == "project" => {
                Err(value.blame_key("`project` belongs at the top of the file, before any table"))
            }
            None => {
                let known = || within.valid_keys().map(|key| key.0);
                let habit = HABITS.iter().find(|(habit, beside, _)| {
                    *habit == value.key() && known().any(|it| it == *beside)
                });
                let hint = habit.map(|(.., advice)| format!("; {advice}")).or_else(|| {
                    nearest(value.key(), known())
                        .map(|it| format!("; the nearest valid key is `{it}`"))
                });
                Err(value.blame_key(format_args!("unknown key{}", hint.unwrap_or_default())))
            }
        })
    }

    /// For a file that the reader has accepted: a key that it ignored, or a value that it took and
    /// the schema would not.
    pub fn disagreement(&self, table: &Table) -> Option<String> {
        let walked = self.walk(table, &mut |within, shape, value| {
            if matches!(within, Self::Keys(_) | Self::Merged(_)) && !value.was_looked_up() {
                return Err(value.blame("it is never read"));
            }
            let form = shape.and_then(|shape| shape.form_of(value));
            form.map(drop).ok_or_else(|| value.blame("it has another shape"))
        });
        walked.err().map(|located| located.message)
    }

    pub(super) fn schema(&self) -> Json {
        // A string can stand for any single value, so that `--var` can fill it in.
        let or_var = |pattern: &str| format!(r"^\s*({pattern})\s*$|\$\{{var\.");
        match self {
            Self::Text => json!({ "type": "string" }),
            Self::Scalar => json!({ "type": ["string", "number", "boolean"] }),
            Self::Whole => {
                json!({ "type": ["integer", "string"], "minimum": 0, "pattern": or_var(r"\+?[0-9]+") })
            }
            Self::Flag => json!({ "type": ["boolean", "string"], "pattern": or_var("true|false") }),
            Self::Duration => json!({ "type": ["string", "integer"], "minimum": 0, "maximum": 0 }),
            Self::Amount => json!({ "type": ["string", "number"], "minimum": 0 }),
            Self::Word(word) => json!({ "const": word }),
            Self::List(item) => json!({ "type": "array", "items": item.schema() }),
            Self::OneOrList(item) => json!({ "anyOf": [item.schema(), Self::List(item).schema()] }),
            Self::Keys(_) | Self::Merged(_) => {
                let property = |Key(name, shape, help): &Key| {
                    let mut schema = shape.schema();
                    schema["description"] = json!(help);
                    (name.to_string(), schema)
                };
                let properties: Map<_, _> = self.valid_keys().map(property).collect();
                json!({ "type": "object", "properties": properties, "additionalProperties": false })
            }
            Self::Named(shape) => {
                json!({ "type": "object", "additionalProperties": shape.schema() })
            }
            Self::Either(forms) => {
                json!({ "anyOf": forms.iter().map(Self::schema).collect::<Vec<_>>() })
            }
            Self::Refused(_) => json!({ "not": {} }),
        }
    }
}

type Visit<'a> = dyn FnMut(&Shape, Option<&Shape>, &Value) -> Result<(), Located> + 'a;
