//! Turns a file's bytes into text, however an editor saved it.

use super::{FileError, MAX_FILE_SIZE};

pub fn to_text(name: &str, bytes: &[u8]) -> Result<String, FileError> {
    let refuse = |line, message: String| FileError { line, ..FileError::whole(name, message) };
    if bytes.len() as u64 > MAX_FILE_SIZE.0 {
        return Err(refuse(None, format!("the file is over the limit of {MAX_FILE_SIZE}")));
    }
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes).ok_or(None),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes).ok_or(None),
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            Some(1 + bytes[..error.valid_up_to()].iter().filter(|b| **b == b'\n').count())
        }),
    };
    let text =
        text.map_err(|line| refuse(line, "this is not UTF-8 text; save it as UTF-8".into()))?;
    // TOML allows a bare CR nowhere, so it can only be a line end.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
