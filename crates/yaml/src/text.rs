//! From a file's bytes to text, whichever way an editor saved it.

use std::borrow::Cow;

use crate::{Cause, Error, MAX_BYTES};

pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error { line: None, cause: Cause::TooLarge });
    }
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => Cow::Owned(utf16(rest, u16::from_le_bytes)?),
        [0xfe, 0xff, rest @ ..] => Cow::Owned(utf16(rest, u16::from_be_bytes)?),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Cow::Borrowed(utf8(rest)?),
    };
    // The scanner would take a NUL for the end, and a crash can leave a file's tail zeroed.
    let forbidden = |byte: u8| byte < b' ' && !b"\t\n\r".contains(&byte);
    match text.bytes().position(forbidden) {
        Some(offset) => Err(Error::at(line_at(text.as_bytes(), offset), Cause::ControlCharacter)),
        None => Ok(text),
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(|error| Error::at(line_at(bytes, error.valid_up_to()), Cause::Encoding))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Error> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| odd.is_empty()).ok_or(Error { line: None, cause: Cause::Encoding })
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
