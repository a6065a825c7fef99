@echo off
rem Make .venv hold Mull's dependencies, unless it already does. Usage: scripts\install [dev]
setlocal
set "starter=python"
py -3 -c "pass" 2>nul && set "starter=py -3"
if defined PYTHON set starter="%PYTHON%"
%starter% -c "pass" 2>nul || (
    echo Mull needs Python 3.11 to 3.14: install one, or set PYTHON to its path. 1>&2
    exit /b 1
)
%starter% "%~dp0install.py" %*
