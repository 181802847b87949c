"""Certificates, passwords and requests for the exporter."""

import base64
import http.client
import json
import ssl
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import bcrypt


def make_certificates(directory):
    """Create self-signed certificates in `directory`, so each is its own CA."""
    for name in ("server", "renewed", "client", "stranger"):
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
            -subj /CN={name} -addext subjectAltName=IP:127.0.0.1,DNS:{name}
            -keyout {name}.key -out {name}.crt"""
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


def build_tls_section(pki, name="server", **options):
    files = {"cert_file": f"{pki}/{name}.crt", "key_file": f"{pki}/{name}.key"}
    return f"tls_server_config: {json.dumps(files | options)}\n"


def build_users_section(user, password):
    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()
    return f"basic_auth_users:\n  {user}: {hashed.replace('$2b$', '$2y$')}\n"  # htpasswd's prefix


def build_auth_header(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def create_client_context(pki, server="server", client=None):
    context = ssl.create_default_context(cafile=pki / f"{server}.crt")
    if client:
        context.load_cert_chain(pki / f"{client}.crt", pki / f"{client}.key")
    return context


def connect(url, tls=None):
    address = urlsplit(url).netloc
    if tls:
        return closing(http.client.HTTPSConnection(address, timeout=60, context=tls))
    return closing(http.client.HTTPConnection(address, timeout=60))


def send_request(connection, path="/metrics", headers=None, method="GET"):
    connection.request(method, path, headers=headers or {})
    response = connection.getresponse()
    response.body = response.read()
    return response


def fetch(url, *request, tls=None, **options):
    with connect(url, tls) as connection:
        return send_request(connection, *request, **options)
