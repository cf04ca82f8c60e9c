//! The shapes that all of AWS's XML answers share.

use anyhow::{bail, ensure};
use quick_xml::Reader;
use quick_xml::events::Event;
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Debug, Deserialize)]
pub struct List<T> {
    /// Auto Scaling calls them members, and EC2 items.
    #[serde(default = "Vec::new", rename = "member", alias = "item")]
    pub items: Vec<T>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { items: Vec::new() }
    }
}

/// One answer to a call that lists things. Its list is never optional: an answer without one must
/// not pass for "there are none".
pub trait Page: DeserializeOwned {
    type Item;

    /// The items, and the token for the next page.
    fn split(self) -> (Vec<Self::Item>, Option<String>);
}

/// An answer that says only that the request was accepted.
#[derive(Deserialize)]
pub struct Accepted {}

/// serde ignores the root's name, which is all that tells an answer from some proxy's web page.
pub fn read_answer<T: DeserializeOwned>(action: &str, body: &str) -> anyhow::Result<T> {
    let mut reader = Reader::from_str(body);
    let root = loop {
        match reader.read_event()? {
            Event::Start(root) | Event::Empty(root) => break root,
            Event::Eof => bail!("it is not XML"),
            _ => {}
        }
    };
    let expected = format!("{action}Response");
    ensure!(root.local_name().into_inner() == expected, "it is not a {expected}");
    Ok(quick_xml::de::from_str(body)?)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AwsRefusal {
    pub code: String,
    #[serde(default)]
    pub message: String,
}

pub fn read_refusal(body: &str) -> Option<AwsRefusal> {
    /// EC2 wraps its error once more than Auto Scaling does.
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Outer {
        error: Option<AwsRefusal>,
        errors: Option<Inner>,
    }

    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Inner {
        error: Vec<AwsRefusal>,
    }

    let outer: Outer = quick_xml::de::from_str(body).ok()?;
    outer.error.or_else(|| outer.errors?.error.into_iter().next())
}

/// AWS writes some absent values as empty elements.
pub fn present(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}
