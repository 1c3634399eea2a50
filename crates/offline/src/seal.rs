//! A stored pod's file: a line that names the format, a random nonce, and the content under ChaCha20-Poly1305.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use keelet_host::fs::cannot;
use keelet_model::PodUid;
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
    rand::{SecureRandom, SystemRandom},
};

const FORMAT: &[u8] = b"keelet offline store 1\n";
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

/// What the store is encrypted under.
pub struct Key(LessSafeKey);

impl Key {
    /// Derives it from a file of random bytes or text. White space at either end does not count, so an editor's final
    /// newline does no harm.
    pub fn read(path: &Path) -> io::Result<Self> {
        let mut secret = Vec::new();
        let most = *SECRET_BYTES.end() as u64 + 1;
        File::open(path).and_then(|file| file.take(most).read_to_end(&mut secret)).map_err(cannot("read", path))?;
        if !SECRET_BYTES.contains(&secret.len()) {
            let cause = format!("it must hold {} to {} bytes", SECRET_BYTES.start(), SECRET_BYTES.end());
            return Err(cannot("use", path)(io::Error::other(cause)));
        }
        Self::derive(secret.trim_ascii())
    }

    pub(crate) fn derive(secret: &[u8]) -> io::Result<Self> {
        let extracted = Salt::new(HKDF_SHA256, FORMAT).extract(secret);
        let key = extracted.expand(&[], &CHACHA20_POLY1305).map_err(|_| io::Error::other("cannot derive a key"))?;
        Ok(Self(LessSafeKey::new(UnboundKey::from(key))))
    }

    /// The result opens only as this pod's file.
    pub(crate) fn seal(&self, pod: &PodUid, mut content: Vec<u8>) -> io::Result<Vec<u8>> {
        let (mut nonce, failed) = ([0; NONCE_LEN], |_| io::Error::other("cannot encrypt the pod"));
        SystemRandom::new().fill(&mut nonce).map_err(failed)?;
        let unique = Nonce::assume_unique_for_key(nonce);
        self.0.seal_in_place_append_tag(unique, Aad::from(pod.as_str()), &mut content).map_err(failed)?;
        Ok([FORMAT, &nonce, &content].concat())
    }

    pub(crate) fn open(&self, pod: &PodUid, sealed: Vec<u8>) -> io::Result<Vec<u8>> {
        let (nonce, content) = (sealed.strip_prefix(FORMAT).and_then(<[u8]>::split_first_chunk))
            .ok_or_else(|| io::Error::other("it is damaged, or from a later keelet"))?;
        let mut content = content.to_vec();
        let opened = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(pod.as_str()), &mut content);
        let length = opened.map_err(|_| io::Error::other("it is damaged, or was written under another key"))?.len();
        content.truncate(length);
        Ok(content)
    }
}
