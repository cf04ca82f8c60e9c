//! Text that is checked once, where it enters, so that later code can trust it.

use std::borrow::Cow;

/// A value that was refused, with the reason in the operator's terms.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::base::text::Invalid(format!($($format)*)) };
}

/// Implements serde for a type through its `Display` and `FromStr`. A text after the type describes
/// it in the API's documents.
#[macro_export]
macro_rules! serde_as_text {
    (from $name:ty, $description:expr) => {
        impl $crate::schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut $crate::schemars::SchemaGenerator) -> $crate::schemars::Schema {
                $crate::base::text::schema($description)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
    ($name:ty $(, $description:expr)?) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        $crate::serde_as_text!(from $name, concat!($($description)?));
    };
}

macro_rules! shown_as_json_name {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(serde_json::json!(self).as_str().unwrap_or_default())
            }
        }
    )*};
}
pub(crate) use shown_as_json_name;

/// Bytes that are neither UTF-8 nor UTF-16 with a byte-order mark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this is not UTF-8 text; save it as UTF-8")]
pub struct NotText {
    /// Not known for UTF-16.
    pub line: Option<usize>,
}

/// The text of a file, however an editor saved it, without its byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if is_damaged {
        let valid = bytes.utf8_chunks().next().filter(|_| encoding == encoding_rs::UTF_8);
        return Err(NotText { line: valid.map(|it| 1 + it.valid().matches('\n').count()) });
    }
    Ok(text)
}

/// As [`decode`], for input in which a stray byte must not spoil the rest. It becomes U+FFFD.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

#[doc(hidden)]
pub fn schema(description: &str) -> schemars::Schema {
    match description.trim() {
        "" => schemars::json_schema!({ "type": "string" }),
        description => schemars::json_schema!({ "type": "string", "description": description }),
    }
}

/// Declares a string type whose only way in, also from JSON, is `$accept`, which may normalise it.
macro_rules! checked_text {
    ($(#[doc = $doc:literal])* $name:ident, $accept:expr) => {
        $(#[doc = $doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(std::sync::Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::base::text::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let accept: fn(&str) -> Result<String, Self::Err> = $accept;
                accept(text).map(|text| Self(text.into()))
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, f)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        $crate::serde_as_text!(from $name, concat!($($doc),*));
    };
}
pub(crate) use checked_text;

/// Quotes a value for a message: cut short, with control characters made visible.
pub fn quoted(value: &str) -> String {
    const SHOWN: usize = 80;
    let shown: String = value.chars().take(SHOWN).collect();
    let cut = if shown.len() < value.len() { "…" } else { "" };
    format!("\"{}{cut}\"", printable(&shown))
}

/// Escapes control characters, so that a program's output cannot drive the reader's terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\t' {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// "1 replica", "2 replicas".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn joined<T: std::fmt::Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Whether it has from 1 to `most` ASCII letters, digits and marks of that `punctuation`.
pub fn is_made_of(text: &str, punctuation: &str, most: usize) -> bool {
    (1..=most).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The candidate that was most likely meant by `word`, if any is near: one for which it could be a
/// slip of the hand, or else one that it cuts short or adds a word to.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LONGEST: usize = 256;
    let word = Some(word).filter(|word| word.len() <= LONGEST)?.to_lowercase();
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let slips = strsim::damerau_levenshtein(&word, &candidate);
        let is_slip = slips <= (word.len() / 4).clamp(1, 3) && slips < word.len();
        let is_cut_short = word.len() >= 3 && candidate.starts_with(&word);
        let is_lengthened =
            word.strip_prefix(&candidate).is_some_and(|rest| rest.starts_with(['_', '-']));
        (is_slip || is_cut_short || is_lengthened).then_some(slips)
    };
    let near = candidates.into_iter().filter_map(|it| Some((distance(it)?, it)));
    near.min_by_key(|(slips, _)| *slips).map(|(_, candidate)| candidate)
}
