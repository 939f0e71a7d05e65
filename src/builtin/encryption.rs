//! Encrypts a file that holds secrets, under a key that is made from those secrets.
//!
//! The database then still holds no secret, and only a skill that is granted the same values can get the file back.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sha2::{Digest, Sha256};

const SALT_BYTES: usize = 32;

/// Returns the encrypted content, followed by its tag and its salt.
pub fn encrypt(content: &[u8], secrets: &[&String]) -> Vec<u8> {
    let mut salt = [0; SALT_BYTES];
    getrandom::fill(&mut salt).expect("the system has random numbers");
    let mut stored = Vec::with_capacity(content.len() + AES_256_GCM.tag_len() + SALT_BYTES);
    stored.extend(content);
    let encrypted = key(&salt, secrets).seal_in_place_append_tag(nonce(), Aad::empty(), &mut stored);
    encrypted.expect("a file is far below the cipher's limit");
    stored.extend(salt);
    stored
}

/// Returns `None` unless the secrets are those that the file was encrypted with.
pub fn decrypt(mut stored: Vec<u8>, secrets: &[&String]) -> Option<Vec<u8>> {
    let salt = stored.split_off(stored.len().checked_sub(SALT_BYTES)?);
    let length = key(&salt, secrets).open_in_place(nonce(), Aad::empty(), &mut stored).ok()?.len();
    stored.truncate(length);
    Some(stored)
}

fn key(salt: &[u8], secrets: &[&String]) -> LessSafeKey {
    let hasher = secrets.iter().fold(Sha256::new_with_prefix(salt), |all, it| all.chain_update(Sha256::digest(it)));
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &hasher.finalize()).expect("the hash has the length of a key"))
}

/// Each file has a key of its own, thanks to its salt, so one nonce serves for all.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}
