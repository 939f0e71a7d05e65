//! Checks a Postgres server's certificate against the authorities that the URL names, and no others.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

/// The authorities that may have signed the server's certificate.
pub struct Authorities(RootCertStore);

impl Authorities {
    pub fn from_pem(pem: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(pem).context("`sslrootcert` is not valid PEM")? {
            roots.add(certificate).context("`sslrootcert` has an invalid certificate")?;
        }
        ensure!(
            !roots.is_empty(),
            "no authority's certificate was found; `sslrootcert` must name a file in PEM format"
        );
        Ok(Self(roots))
    }

    pub fn of_the_system() -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(!roots.is_empty(), "this system has no authority's certificate; name one in `sslrootcert`");
        Ok(Self(roots))
    }

    /// TLS settings that trust these authorities. `client` is the gateway's own certificate and key, as PEM.
    pub fn client_config(self, checks_name: bool, client: Option<(String, String)>) -> Result<ClientConfig> {
        let provider = crypto::aws_lc_rs::default_provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let builder = if checks_name {
            builder.with_root_certificates(self.0)
        } else {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyHostName { roots: self.0, algorithms }))
        };
        let Some((certificate, key)) = client else { return Ok(builder.with_no_client_auth()) };
        let chain = certificates(&certificate).context("`sslcert` is not valid PEM")?;
        // The parser's error is left out, because it can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().context("`sslkey` has no key in PEM format")?;
        builder.with_client_auth_cert(chain, key).context("`sslcert` and `sslkey` cannot be used together")
    }
}

fn certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::ok).collect()
}

/// Accepts a certificate that one of the authorities has signed, whichever host it names, as `verify-ca` asks.
#[derive(Debug)]
struct AnyHostName {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyHostName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
