//! The key `files`: small text goes into the definition, and a container's other files are shipped.

use std::collections::BTreeMap;

use super::Attachments;
use super::source::Located;
use super::value::{Table, Value};
use crate::spec::secret::{MAX_FILES, MAX_FILES_SIZE, Piece, ShippedFile};
use crate::spec::volume::MountPath;

enum Entry<'a> {
    Secret(Value<'a>),
    ReadOnly(Value<'a>),
    Writable(Value<'a>),
}

pub fn read(
    table: &Table,
    in_container: bool,
    attachments: &mut dyn Attachments,
) -> Result<BTreeMap<MountPath, Piece>, Located> {
    let entries = table.entries("files")?;
    if entries.len() > MAX_FILES {
        return Err(table.blame("files", format_args!("the limit is {MAX_FILES}")));
    }
    let (mut files, mut room) = (BTreeMap::new(), MAX_FILES_SIZE.0 as usize);
    for value in entries {
        let at = value.parsed_key()?;
        let piece = match entry(value)? {
            Entry::Secret(name) => Piece::Secret(name.parsed()?),
            Entry::ReadOnly(path) if in_container => match small_text(&path, room, attachments)? {
                Some(text) => {
                    room -= text.len();
                    Piece::Text(text.into())
                }
                None => ship(&path, false, attachments)?,
            },
            Entry::ReadOnly(path) => Piece::Text(text_of_process(&path, attachments)?.into()),
            Entry::Writable(path) if in_container => ship(&path, true, attachments)?,
            Entry::Writable(path) => {
                return Err(path.blame("`writable` needs an `image`; put it in the artifact"));
            }
        };
        files.insert(at, piece);
    }
    Ok(files)
}

fn entry(value: Value) -> Result<Entry, Located> {
    if !value.is_table() {
        return Ok(Entry::ReadOnly(value));
    }
    let table = value.table()?;
    match (table.get("secret"), table.get("from"), table.read("writable", Value::boolean)?) {
        (Some(name), None, None) => Ok(Entry::Secret(name)),
        (None, Some(path), Some(true)) => Ok(Entry::Writable(path)),
        (None, Some(path), _) => Ok(Entry::ReadOnly(path)),
        _ => Err(value.blame("give `secret`, or `from` with any `writable`")),
    }
}

/// `None` also for a file that cannot be read. Shipping it then says why.
fn small_text(
    value: &Value,
    room: usize,
    attachments: &mut dyn Attachments,
) -> Result<Option<String>, Located> {
    let path = value.string()?;
    if attachments.needs_shipping(&path) {
        return Ok(None);
    }
    let bytes = attachments.file(&path, MAX_FILES_SIZE).ok().filter(|bytes| bytes.len() <= room);
    Ok(bytes.and_then(|bytes| String::from_utf8(bytes).ok()))
}

fn ship(
    value: &Value,
    writable: bool,
    attachments: &mut dyn Attachments,
) -> Result<Piece, Located> {
    let (archive, kind) = attachments.ship(&value.string()?).map_err(|why| value.blame(why))?;
    Ok(Piece::Shipped(ShippedFile { archive, kind, writable }))
}

fn text_of_process(value: &Value, attachments: &mut dyn Attachments) -> Result<String, Located> {
    let path = value.string()?;
    let bytes = attachments.file(&path, MAX_FILES_SIZE).map_err(|problem| {
        let is_folder = attachments.needs_shipping(&path);
        value.blame(format_args!(
            "{problem}{}",
            if is_folder { "; put it in the artifact" } else { "" }
        ))
    })?;
    String::from_utf8(bytes)
        .map_err(|_| value.blame(format_args!("{path} is not UTF-8 text; put it in the artifact")))
}
