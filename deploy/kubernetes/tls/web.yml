tls_server_config:
  cert_file: /etc/bpfstat/tls/tls.crt
  key_file: /etc/bpfstat/tls/tls.key
