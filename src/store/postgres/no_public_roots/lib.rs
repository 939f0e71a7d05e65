//! sqlx adds `sslrootcert` to the public authorities of the crate `webpki-roots`, and cannot be told to leave those
//! out. With `sslmode=verify-ca`, any web site's certificate would then pass for the database's. Skillgate's
//! `Cargo.toml` patches that crate with this one, so that only the authorities which the URL names are trusted.

pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
