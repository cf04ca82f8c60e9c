//! A stream encrypted under a passphrase.
//!
//! After the header come frames of ChaCha20-Poly1305, each with its number and whether it is the last
//! in its nonce. So none can be altered, moved or left out. The key comes from PBKDF2-HMAC-SHA256.

use std::io::{self, Cursor, Read, Write};
use std::num::NonZeroU32;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use ring::pbkdf2;

pub const MAGIC: &[u8] = b"tidewall-encrypted\n";
const FORMAT: u8 = 1;
const ROUNDS: u32 = 600_000;
const MOST_ROUNDS: u32 = 20_000_000;
/// The format, the rounds and the salt.
const PARAMETER_BYTES: usize = 1 + 4 + 16;
/// Every frame but the last holds this much, and the last less.
const FRAME_BYTES: usize = 64 << 10;

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

struct Frames {
    key: LessSafeKey,
    count: u64,
}

impl Frames {
    fn new(passphrase: &str, parameters: [u8; PARAMETER_BYTES]) -> io::Result<Self> {
        let [format, a, b, c, d, salt @ ..] = parameters;
        if format != FORMAT {
            return Err(invalid(format_args!(
                "its encryption has format {format}, from a newer Tidewall"
            )));
        }
        let rounds = NonZeroU32::new(u32::from_be_bytes([a, b, c, d]))
            .filter(|rounds| rounds.get() <= MOST_ROUNDS)
            .ok_or_else(|| invalid("its header is damaged"))?;
        let mut key = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, &salt, passphrase.as_bytes(), &mut key);
        let key = UnboundKey::new(&CHACHA20_POLY1305, &key).map_err(invalid)?;
        Ok(Self { key: LessSafeKey::new(key), count: 0 })
    }

    /// The salt is random, so no key is used for two streams.
    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.count.to_be_bytes());
        nonce[11] = is_last.into();
        self.count += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

pub struct Encrypting<W> {
    out: W,
    frames: Frames,
    frame: Vec<u8>,
}

impl<W: Write> Encrypting<W> {
    pub fn new(mut out: W, passphrase: &str) -> io::Result<Self> {
        let mut parameters = crate::random::random_bytes::<PARAMETER_BYTES>();
        parameters[0] = FORMAT;
        parameters[1..5].copy_from_slice(&ROUNDS.to_be_bytes());
        out.write_all(&[MAGIC, &parameters].concat())?;
        Ok(Self { out, frames: Frames::new(passphrase, parameters)?, frame: Vec::new() })
    }

    fn end_frame(&mut self) -> io::Result<()> {
        let nonce = self.frames.next_nonce(self.frame.len() < FRAME_BYTES);
        let sealed = self.frames.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut self.frame);
        sealed.map_err(invalid)?;
        self.out.write_all(&self.frame)?;
        self.frame.clear();
        Ok(())
    }

    /// Without this, the stream reads as cut short.
    pub fn finish(mut self) -> io::Result<()> {
        self.end_frame()?;
        self.out.flush()
    }
}

impl<W: Write> Write for Encrypting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(FRAME_BYTES - self.frame.len());
        self.frame.extend_from_slice(&bytes[..taken]);
        if self.frame.len() == FRAME_BYTES {
            self.end_frame()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub struct Decrypting<R> {
    input: R,
    frames: Frames,
    frame: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: Read> Decrypting<R> {
    /// `input` begins after [`MAGIC`].
    pub fn new(mut input: R, passphrase: &str) -> io::Result<Self> {
        let mut parameters = [0; PARAMETER_BYTES];
        input.read_exact(&mut parameters).map_err(|_| invalid("it is cut short"))?;
        let frames = Frames::new(passphrase, parameters)?;
        let mut stream = Self { input, frames, frame: Cursor::default(), has_ended: false };
        stream.next_frame()?;
        Ok(stream)
    }

    fn next_frame(&mut self) -> io::Result<()> {
        let mut frame = Vec::with_capacity(FRAME_BYTES + MAX_TAG_LEN);
        self.input.by_ref().take((FRAME_BYTES + MAX_TAG_LEN) as u64).read_to_end(&mut frame)?;
        let (is_first, is_last) = (self.frames.count == 0, frame.len() < FRAME_BYTES + MAX_TAG_LEN);
        let nonce = self.frames.next_nonce(is_last);
        let opened = self.frames.key.open_in_place(nonce, Aad::empty(), &mut frame);
        let length = opened.map(|plain| plain.len()).map_err(|_| {
            if is_first {
                invalid("the passphrase is wrong, or the file is damaged")
            } else {
                invalid("it is damaged or cut short")
            }
        })?;
        frame.truncate(length);
        (self.frame, self.has_ended) = (Cursor::new(frame), is_last);
        Ok(())
    }
}

impl<R: Read> Read for Decrypting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.frame.position() == self.frame.get_ref().len() as u64 && !self.has_ended {
            self.next_frame()?;
        }
        self.frame.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_ends_on_a_frame_is_whole_only_with_its_empty_last_frame() {
        let (plain, mut sealed) = (vec![7; 2 * FRAME_BYTES], Vec::new());
        let mut out = Encrypting::new(&mut sealed, "secret").unwrap();
        out.write_all(&plain).unwrap();
        out.finish().unwrap();
        let open = |sealed: &[u8]| {
            let mut read = Vec::new();
            Decrypting::new(&sealed[MAGIC.len()..], "secret")?.read_to_end(&mut read).map(|_| read)
        };
        assert_eq!(open(&sealed).unwrap(), plain);
        assert!(open(&sealed[..sealed.len() - MAX_TAG_LEN]).is_err());
    }
}
