"""A self-signed certificate for tests of TLS."""

import subprocess

OPENSSL = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"


def save_certificate(folder):
    """Returns the path of one PEM file with a certificate for 127.0.0.1 and its private key."""
    path = folder / "certificate.pem"
    subprocess.run([*OPENSSL.split(), "-keyout", path, "-out", path], check=True, capture_output=True)
    return path
