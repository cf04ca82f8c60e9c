//! Turns a file's bytes into text, however an editor saved it.

use super::{FileError, MAX_FILE_SIZE};
use crate::base::text::decode;

pub fn to_text(name: &str, bytes: &[u8]) -> Result<String, FileError> {
    let refuse = |line, message: String| FileError { line, ..FileError::whole(name, message) };
    if bytes.len() as u64 > MAX_FILE_SIZE.0 {
        return Err(refuse(None, format!("the file is over the limit of {MAX_FILE_SIZE}")));
    }
    let text = decode(bytes).map_err(|error| refuse(error.line, error.to_string()))?;
    // Tools that each add a mark leave several. TOML allows a bare CR nowhere, so it can only be a line end.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
