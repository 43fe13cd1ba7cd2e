//! Certificates and tokens that change while a node runs.

use std::{fs, path::Path, sync::Arc};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use shardwright_client::{Client, Code};
use shardwright_host::net::{Security, Tls};
use shardwright_testkit::{Authority, eventually, free_address};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::support::{cluster, host_of, until_logged};

async fn metrics_over_tls(address: &str, ca: &Path) -> String {
    let security = Security::client(Some(Tls::load(ca, None).unwrap()));
    let mut stream = security.connect(address).await.unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\nauthorization: Bearer admin\r\n\r\n").await.unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).await.ok();
    text
}

#[tokio::test]
async fn new_files_are_used_with_no_connection_dropped_and_bad_ones_are_not() {
    let cluster = cluster(1).await;
    let address = free_address();
    let [directory, ca, tokens] = ["", "ca.pem", "tokens.toml"].map(|name| cluster.path(name));
    let authority = Authority::new();
    authority.issue(&directory, &[host_of(&address)], 2100);
    let allow = |secret: &str| {
        fs::write(&tokens, format!("[tokens.t]\nrole = 'admin'\nsecret = '{secret}'")).unwrap()
    };
    allow("old");
    let flags =
        "--token admin --tokens-file tokens.toml --tls-ca ca.pem --tls-cert node.pem --tls-key node.key";
    let mut node = cluster.node("n", &format!("controller --listen {address} {flags}"));
    let client = |token| Client::builder([&address]).tls_ca(&ca).token(token).build().unwrap();
    let admin = client("admin");
    eventually("it serves", async || admin.maps().await.ok()).await;
    let security = Security::client(Some(Tls::load(&ca, None).unwrap()));
    let mut connection = security.connect(&address).await.unwrap();
    let expiry = async |seconds: u64| {
        metrics_over_tls(&address, &ca)
            .await
            .contains(&format!("certificate_expiry_timestamp_seconds {seconds}"))
    };
    assert!(expiry(4_102_444_800).await);

    authority.issue(&directory, &[host_of(&address)], 2200);
    allow("new");
    node.hang_up();
    eventually("the new token works", async || client("new").maps().await.ok()).await;
    assert_eq!(client("old").maps().await.unwrap_err().code, Code::Unauthenticated);
    eventually("the new certificate is used", async || expiry(7_258_118_400).await.then_some(())).await;
    connection.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
    assert_eq!(connection.read_u8().await.unwrap(), b'H');

    let trusted = fs::read(&ca).unwrap();
    let spoilers: [(&dyn Fn(), &str); 4] = [
        (&|| fs::write(&tokens, "[tokens.t").unwrap(), "keeping the old tokens"),
        (&|| fs::write(cluster.path("node.key"), "half").unwrap(), "node.key for TLS"),
        (&|| authority.issue(&directory, &[host_of(&address)], 2001), "it has expired"),
        (&|| Authority::new().issue(&directory, &[host_of(&address)], 2300), "other nodes would refuse it"),
    ];
    for (spoil, complaint) in spoilers {
        // Stopped, so that it reads no mixture of files.
        node.pause();
        spoil();
        fs::write(&ca, &trusted).unwrap();
        node.hang_up();
        node.resume();
        until_logged(&node, complaint, 1).await;
        client("new").maps().await.unwrap();
        assert!(expiry(7_258_118_400).await);
    }
    assert!(metrics_over_tls(&address, &ca).await.contains("shardwright_reloads_failing 2"));

    // A container's files change with no signal.
    allow("newest");
    eventually("the newest token works", async || client("newest").maps().await.ok()).await;
}

#[tokio::test]
async fn the_client_offers_h2_to_a_proxy() {
    let directory = tempfile::TempDir::new().unwrap();
    let address = free_address();
    Authority::new().issue(directory.path(), &[host_of(&address)], 2100);
    let chain = vec![CertificateDer::from_pem_file(directory.path().join("node.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.path().join("node.key")).unwrap();
    #[allow(deprecated, reason = "ring is the provider that the product uses")]
    let builder =
        rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
    let proxy = TcpListener::bind(&address).await.unwrap();

    let client = Client::builder([&address]).tls_ca(directory.path().join("ca.pem")).build().unwrap();
    tokio::spawn(async move { client.maps().await });
    let accepted =
        tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(proxy.accept().await.unwrap().0).await;
    assert_eq!(accepted.unwrap().get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
}
