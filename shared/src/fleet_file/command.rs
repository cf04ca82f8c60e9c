//! A command line, with a replica's variables in its words.

use super::interpolate::{Name, Names};
use super::source::Located;
use super::value::Value;
use crate::spec::secret::is_secret;
use crate::spec::template::{Hole, Template};

pub fn read(value: &Value, names: &Names) -> Result<Vec<Template>, Located> {
    let words = value.list().ok_or_else(|| {
        value.expected("a list such as [\"./server\", \"--port\", \"${PORT}\"] (there is no shell)")
    })?;
    // Every user of a host can read a command line, so nothing in one is hidden.
    let reveal = |word: &Value| {
        let template = word.template(names)?;
        let is_leaked = |(name, known): &(&String, &Name)| {
            let Name::Fixed(known) = known else { return false };
            known.holes().any(|hole| {
                matches!(hole, Hole::Private(text) if is_secret(name, text))
                    && template.holes().any(|it| it == hole)
            })
        };
        match names.iter().find(is_leaked) {
            Some((name, _)) => Err(word.blame(format_args!(
                "{name} looks secret, and a command is shown in plans. Have the program read the \
                 variable, or a shell: [\"sh\", \"-c\", \"exec program \\\"${name}\\\"\"]"
            ))),
            None => Ok(template.map_private(|text| text.into())),
        }
    };
    words.iter().map(reveal).collect()
}
