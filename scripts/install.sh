# Shared by scripts/robvib and scripts/test. PYTHON picks the interpreter (3.15 or newer).
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

install_once() {
  local stamp=$venv/installed-$1 extras=$2
  cmp -s "$root/setup.cfg" "$stamp" && return
  echo "Installing robvib into $venv; PyTorch makes this a few GB." >&2
  "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null ||
    "${PYTHON:-python3}" -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$root$extras" >&2
  if [[ $extras == *robustbench* ]]; then
    # It pins a timm that no longer imports, and must overwrite the old copy in torchattacks.
    "$venv/bin/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps \
      robustbench==1.1.1 >&2
  fi
  cp "$root/setup.cfg" "$stamp"
}
