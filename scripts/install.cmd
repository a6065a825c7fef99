@echo off
rem Make .venv hold Mull's dependencies, unless it already does. Usage: scripts\install [dev]
setlocal
set starter=py -3
py -3 -c "pass" >nul 2>nul
if errorlevel 1 set starter=python
if defined PYTHON set starter="%PYTHON%"
%starter% -c "pass" >nul 2>nul
if errorlevel 1 (
    echo Mull needs Python 3.11 to 3.14: install one, or set PYTHON to its path. 1>&2
    exit /b 1
)
%starter% "%~dp0install.py" %*
exit /b %errorlevel%
