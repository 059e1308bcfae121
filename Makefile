# Development tasks, in the active virtual environment. `.ci/run` calls these targets.
.PHONY: install format lint typecheck test test-slow test-newest check reference

install:
	pip install --quiet -e ".[test,lint]"

format:
	ruff check --fix .
	ruff format .

lint:
	ruff check .
	ruff format --check .
	lint-imports

# The fast tests fail if these pages are stale.
reference:
	python -m docs.reference.generate

typecheck:
	mypy

test:
	pytest -n 2

test-slow:
	pytest -m slow

# Users get the newest release of every dependency, whatever uv.lock holds and pip is constrained to.
test-newest:
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	uv venv --quiet "$$directory/venv" && \
	uv pip install --quiet --upgrade --python "$$directory/venv" . && \
	cd "$$directory" && \
	venv/bin/nas search --budget capsule_1M --trials 3 --steps 20 --teacher imagenet --out run && \
	venv/bin/nas export run --out model

check: lint typecheck test
